"""A log file for a process that keeps its own streams."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollmesh.redaction import guard

LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """What rollmesh logs meanwhile goes to this file alone."""
    own = logging.getLogger("rollmesh")
    level, propagate = own.level, own.propagate
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        guard(file)
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        own.addHandler(handler)
        own.setLevel(logging.INFO)
        own.propagate = False
        try:
            yield
        finally:
            own.removeHandler(handler)
            own.setLevel(level)
            own.propagate = propagate
