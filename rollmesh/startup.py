"""Keeps the garbage collector from slowing a process, at its start and under load."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Put off full garbage collections, which find nothing in new modules and take a quarter of their import time."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # else it is for another thread to end
            gc.set_threshold(young, middle, old)


def collect_rarely() -> None:
    """By default it runs every 700 objects, so it would go through those of each batch of calls again and again."""
    gc.set_threshold(50_000, 1, gc.get_threshold()[2])


_NEVER = 2**30
