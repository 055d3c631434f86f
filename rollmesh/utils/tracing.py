"""What each process of the mesh was doing, and when.

Nodes share no disk, so events ride towards the driver on the answers that a process gives anyway: it `drain`s its own
and those that it has `adopt`ed from its callees.
"""

import os
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

Event = tuple[str, str, float, float, dict[str, Any]]
"""The process, what it did, the start in epoch seconds, the seconds that it took, and details."""

_events: deque[Event] = deque(maxlen=200_000)  # the oldest go, where nobody comes to fetch them
_process: str | None = None


def start(role: str) -> None:
    """Until this is called, the process records nothing."""
    global _process
    _process = f"{role} ({socket.gethostname()}:{os.getpid()})"


@contextmanager
def span(name: str, **details: Any) -> Iterator[None]:
    began = time.time()
    try:
        yield
    finally:
        if _process:
            _events.append((_process, name, began, max(time.time() - began, 0), details))


def adopt(events: Iterable[Event]) -> None:
    _events.extend(events)


def drain() -> list[Event]:
    events = []
    with suppress(IndexError):  # other threads add and take meanwhile
        while True:
            events.append(_events.popleft())
    return events
