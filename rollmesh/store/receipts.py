"""How workers tell the driver that their shards of a checkpoint are on disk. A call would wait for an update."""

from pathlib import Path

from rollmesh.errors import RunError
from rollmesh.store.checkpoints import Files
from rollmesh.store.files import FORMAT, read_versioned, to_json, write_atomically


def leave_receipt(folder: Path, rank: int, workers: int, files: Files, error: str = "") -> Path:
    receipt = {"format": FORMAT, "workers": workers, "files": files, "error": error}
    write_atomically(path := folder / f"receipt-{rank}.json", to_json(receipt))
    return path


def take_receipts(folder: Path) -> Files | None:
    """All workers' files, once each has left its receipt. Raises a worker's error."""
    receipts = {path: read_versioned(path) for path in folder.glob("receipt-*.json")}
    for receipt in receipts.values():
        if receipt["error"]:
            raise RunError(receipt["error"])
    if not any(receipt["workers"] == len(receipts) for receipt in receipts.values()):
        return None
    for path in receipts:
        path.unlink()
    return {name: (size, crc) for receipt in receipts.values() for name, (size, crc) in receipt["files"].items()}
