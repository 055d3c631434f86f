"""The end of each of a run's logs, and the traceback of the error that ended it."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from rollmesh.store.s3.download import fetch, fetch_file
from rollmesh.utils.redaction import redact
from rollmesh.viewer.files import Folder
from rollmesh.viewer.run import TRACEBACK, RunView

MAX_BYTES = 32 * 2**10
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Tail(NamedTuple):
    """`cut` says that the file has more before `text`."""

    name: str
    text: str
    cut: bool


def traceback_of(run: RunView) -> Tail | None:
    if run.folder.remote and run.status == "failed":  # a run that has resumed must not get its old one back
        fetch_file(run.folder.path / TRACEBACK)
    return _tail(run.folder, TRACEBACK)


def logs_of(run: RunView) -> list[Tail]:
    """Those that are not empty, the driver's first."""
    folder = run.folder / "logs"
    if folder.remote:
        fetch(folder.path)
    names = [name for name in folder.listing()[0] if name.endswith(".log")]
    names.sort(key=lambda name: (name != "driver.log", name))
    return [tail for name in names if (tail := _tail(folder, name))]


def _tail(folder: Folder, name: str) -> Tail | None:
    with suppress(OSError), folder.open(name) as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_BYTES))
        text = file.read(MAX_BYTES).decode(errors="replace").rstrip()
        if start:  # from the first whole line, if there is one
            text = text.partition("\n")[2] or text
        # What native code prints is masked in the file only when the run ends.
        return Tail(name, redact(_TERMINAL_CODE.sub("", text)), start > 0) if text else None
    return None
