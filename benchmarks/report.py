"""Keeps a benchmark's own lines apart from those of the commands that it runs."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


def say(text: str) -> None:
    print(text, file=sys.__stdout__, flush=True)


@contextlib.contextmanager
def reported(prefix: str) -> Iterator[Path]:
    """A new folder, which stays. All that is printed, but for what is said, goes to its commands.log."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    say(f"run folders and logs: {folder}")
    with (folder / "commands.log").open("w", buffering=1) as log, contextlib.redirect_stdout(log):
        yield folder
