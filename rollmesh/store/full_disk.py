"""Waits for room on the run folder's disk, where a write has found none."""

import time
from collections.abc import Callable
from typing import TypeVar

from safetensors import SafetensorError

from rollmesh.errors import FULL_DISK

T = TypeVar("T")


class DiskPatience:
    """Once `seconds` have passed in vain, no later write waits."""

    def __init__(self, seconds: float = 0, warn: Callable[[str], None] = lambda _: None) -> None:
        self._seconds, self._warn = seconds, warn

    def write(self, attempt: Callable[[], T]) -> T:
        """A failed `attempt` must leave nothing behind that the next would add to."""
        deadline = None
        while True:
            try:
                return attempt()
            except (OSError, SafetensorError) as error:
                if not (self._seconds and _is_full(error)):
                    raise
                if deadline is None:
                    deadline = time.monotonic() + self._seconds
                    self._warn(f"{error}. Waiting up to {self._seconds:g} s (faults.patience) for room on the disk")
                if time.monotonic() > deadline:
                    self._seconds = 0
                    raise
            time.sleep(0.5)


def _is_full(error: Exception) -> bool:
    """safetensors has the system's number only in its message."""
    if isinstance(error, OSError):
        return error.errno in FULL_DISK
    return any(f"os error {number}" in str(error) for number in FULL_DISK)
