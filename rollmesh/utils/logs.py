"""Log files, and the bound on their size."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from filelock import lock_descriptor

from rollmesh.utils.cpython_compat import filter_writes
from rollmesh.utils.redaction import guard

LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
MOST_BYTES, FIRST_BYTES, LAST_BYTES = 8 * 2**20, 2**20, 3 * 2**20
"""A log that outgrows the first keeps so much of its start and of its end."""
_LOOK_EVERY = 2**18
_GAP = b"\n[rollmesh has cut the middle out of this log]\n"


class BoundedLog:
    """A file to which several processes may append. What others write while it is being cut is lost."""

    def __init__(self, path: Path) -> None:
        self._path, self._unseen = path, 0
        self._cutting = threading.RLock()  # a writer waits for this process's own cut, or it would outrun it
        os.register_at_fork(after_in_child=self._forget_cut)

    def watch(self, *streams: TextIO) -> None:
        """For as long as the process lives. Native code and children write past the streams, so a thread looks too."""
        for stream in streams:
            filter_writes(stream, self.note)
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def note(self, text: str) -> str:
        """Of text that is about to be written, the part that may be."""
        self._unseen += len(text)
        if self._unseen > _LOOK_EVERY:
            self._unseen = 0
            self.cut()
        return text if len(text) <= LAST_BYTES else f"[rollmesh has left out {len(text):,} characters]\n"

    def cut(self) -> None:
        with self._cutting, suppress(OSError), self._path.open("a+b") as file:
            if file.tell() <= MOST_BYTES or not lock_descriptor(file.fileno(), blocking=False):
                return
            # At the ends of lines, since half of a secret would no longer be found and masked.
            size = file.seek(0, os.SEEK_END)
            first = os.pread(file.fileno(), FIRST_BYTES, 0).rpartition(b"\n")[0]
            last = os.pread(file.fileno(), LAST_BYTES, max(size - LAST_BYTES, 0)).partition(b"\n")[2]
            if size > MOST_BYTES:
                file.truncate(len(first))
                file.write(_GAP + last)

    def _forget_cut(self) -> None:
        self._cutting = threading.RLock()

    def _keep_looking(self) -> None:
        while self._path.exists():
            self.cut()
            time.sleep(0.25)


@contextmanager
def logging_to(path: Path, others: Sequence[str] = ()) -> Iterator[None]:
    """What rollmesh logs meanwhile goes to this file alone; and so does what is given to the `others` loggers."""
    own = logging.getLogger("rollmesh")
    level, propagate = own.level, own.propagate
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        filter_writes(file, BoundedLog(path).note)
        guard(file)
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        own.addHandler(handler)
        own.setLevel(logging.INFO)
        own.propagate = False

        def divert(record: logging.LogRecord) -> bool:  # a filter, since libraries replace their loggers' handlers
            handler.handle(record)
            return False

        for name in others:
            logging.getLogger(name).addFilter(divert)
        try:
            yield
        finally:
            for name in others:
                logging.getLogger(name).removeFilter(divert)
            own.removeHandler(handler)
            own.setLevel(level)
            own.propagate = propagate
