"""What makes a process quicker: fitting threads, less garbage collection, and no needless import of torch."""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

_RARELY, _NEVER = (50_000, 1), 2**30
_BRIEF_SPIN = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}  # the first is for runtimes other than GNU's
_WITHOUT_TORCH = """
import gc, os, pickle, sys
gc.disable()
sys.modules["torch"] = None
answer = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
pickle.dump(pickle.load(sys.stdin.buffer)(), answer)
answer.close()
os._exit(0)
"""


def use_cores(threads: int, oversubscribed: bool) -> None:
    """For a process that is about to import torch, which reads these then.

    OpenMP's idle threads spin for milliseconds by default. That is fastest alone, but starves another process that
    computes on the same cores, so if those are `oversubscribed` they soon sleep.
    """
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if oversubscribed and not os.environ.keys() & _BRIEF_SPIN.keys():
        os.environ.update(_BRIEF_SPIN)


@contextmanager
def importing() -> Iterator[None]:
    """Put off garbage collections, which find nothing in new modules and take a quarter of their import time."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(*_RARELY, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # else it is for another thread to end
            gc.set_threshold(young, middle, old)


def collect_rarely() -> None:
    """By default it runs every 700 objects, so it would go through those of each batch of calls again and again.

    Not for a process with a model or the user's code, where a few objects in a cycle may hold gigabytes.
    """
    gc.set_threshold(*_RARELY, gc.get_threshold()[2])


def without_torch(work: Callable[[], T], meanwhile: Callable[[], object]) -> T | None:
    """The result of `work` in a process that cannot find torch; None if it fails there in any way.

    Transformers imports torch wherever it finds it, even to read a tokenizer, and that takes three times as long.
    """
    command, variables = (
        [sys.executable, "-P", "-c", _WITHOUT_TORCH],
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )

    def ask() -> bytes:
        task = pickle.dumps(work)
        return subprocess.check_output(command, input=task, env=variables, stderr=subprocess.DEVNULL, timeout=120)

    with ThreadPoolExecutor(1) as waiter:
        child = waiter.submit(ask)
        meanwhile()
        with suppress(Exception):
            return pickle.loads(child.result())
    return None
