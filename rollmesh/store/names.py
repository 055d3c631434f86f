"""What a run is called in dashboards."""

from pathlib import Path

from rollmesh.store.files import read_versioned

SWEEP_MARKER = "sweep.json"


def run_name(given: str | None, folder: Path) -> str:
    """A trial's folder, and an evaluation's, say little by themselves."""
    if folder.parent.name == "evals" and folder.name.isdecimal():
        return f"{run_name(given, folder.parent.parent)}-eval-{folder.name}"
    if (folder.parent / SWEEP_MARKER).exists():
        return f"{given or folder.parent.name}-{folder.name}"
    return given or folder.name


def group_name(folder: Path) -> str | None:
    """For a sweep's trial. The id parts it from an earlier sweep in a folder of the same name."""
    try:
        sweep = read_versioned(folder.parent / SWEEP_MARKER)
    except (OSError, ValueError):
        return None
    return "-".join(filter(None, [folder.parent.name, sweep.get("id")]))
