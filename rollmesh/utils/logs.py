"""A log file for a process that keeps its own streams."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rollmesh.utils.redaction import guard

LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


@contextmanager
def logging_to(path: Path, others: Sequence[str] = ()) -> Iterator[None]:
    """What rollmesh logs meanwhile goes to this file alone; and so does what is given to the `others` loggers."""
    own = logging.getLogger("rollmesh")
    level, propagate = own.level, own.propagate
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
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
