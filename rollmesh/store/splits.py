"""split.json: the rows that a run holds out, and all that it may have trained on, by their keys."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollmesh.errors import InputError
from rollmesh.store.files import FORMAT, read_versioned, to_json, write_atomically
from rollmesh.store.s3.client import shown

FILE = "split.json"


@dataclass(frozen=True)
class SplitRecord:
    """Of one task. `source` is a hash of its environment and settings, and `held_out` is in the order of evaluation."""

    source: str
    size: int
    trained: np.ndarray
    held_out: np.ndarray


def write_splits(folder: Path, records: Mapping[str, SplitRecord]) -> None:
    tasks = {
        name: {**vars(record), "trained": _packed(record.trained), "held_out": _packed(record.held_out)}
        for name, record in records.items()
    }
    write_atomically(folder / FILE, to_json({"format": FORMAT, "tasks": tasks}, indent=2))


def read_splits(folder: Path) -> dict[str, SplitRecord] | None:
    """None for a run of the first release, which stored no split."""
    try:
        return {
            name: SplitRecord(task["source"], task["size"], _unpacked(task["trained"]), _unpacked(task["held_out"]))
            for name, task in read_versioned(folder / FILE)["tasks"].items()
        }
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, zlib.error):
        raise InputError(
            f"{shown(folder / FILE)} is damaged; restore it, or delete it if the run's data has never changed"
        ) from None


def _packed(keys: np.ndarray) -> str:
    """As differences, so that a million row numbers take a few kilobytes."""
    steps = np.diff(keys.astype("<i8"), prepend=0)
    return base64.b64encode(zlib.compress(steps.tobytes(), 1)).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum()
