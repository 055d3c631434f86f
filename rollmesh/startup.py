"""A quicker start for the processes that import torch and Transformers."""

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


_NEVER = 2**30
