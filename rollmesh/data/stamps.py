"""Notices that a data file has changed while a run is under way."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from rollmesh.errors import RunError

Stamps = Mapping[str, tuple[int, int] | None]
"""Each file's size and time of change; None if it is gone."""


def stamps_of(files: Iterable[Path | str]) -> Stamps:
    found = {str(file): os.stat(file) if os.path.exists(file) else None for file in files}
    return {file: status and (status.st_size, status.st_mtime_ns) for file, status in found.items()}


def check_unchanged(stamps: Stamps) -> None:
    """A process that loaded other rows than the driver's would play the wrong row for each number."""
    for file, stamp in stamps_of(stamps).items():
        if stamp != stamps[file]:
            raise RunError(f"{file} has changed since the run started; the same command resumes with the new rows")
