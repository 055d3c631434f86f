"""A logger's process. It tells the driver things in lines of JSON, and winds up when its input closes."""

import itertools
import json
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from rollmesh.errors import RunError
from rollmesh.loggers.follow import Follower
from rollmesh.loggers.job import Job, Sink, Unreachable
from rollmesh.utils import redaction
from rollmesh.utils.redaction import describe

POLL_SECONDS = 1
ORPHAN_SECONDS = 5
"""For what is left to send, once the driver has been killed."""


def follow(sink: Sink, job: Job, ending: threading.Event) -> None:
    for tries in itertools.count():
        last_chance = ending.is_set()
        try:
            mark, place = sink.open()
            break
        except Unreachable as error:
            if last_chance:
                raise RunError(
                    f"it cannot be reached ({error}). The same `rollmesh train` sends what it lacks"
                ) from None
            if not tries:
                _tell("warn", f"it cannot be reached, and will get every step once it can: {error}")
            ending.wait(min(2**tries, 120))
    _tell("say", place)
    follower, last = Follower(Path(job.folder), job.samples, mark), False
    while not last:
        last = ending.wait(POLL_SECONDS)
        for entry in follower.news():
            sink.write(entry)
    sink.close(follower.mark)


def _sink(name: str, job: Job) -> Sink:
    if name == "wandb":
        from rollmesh.loggers.to_wandb import WandB

        return WandB(job)
    from rollmesh.loggers.to_tensorboard import TensorBoard

    return TensorBoard(job)


def _tell(kind: str, text: str) -> None:
    with suppress(OSError):  # the driver is dead
        os.write(_DRIVER, f"{json.dumps([kind, text])}\n".encode())


def _watch_driver(ending: threading.Event) -> None:
    """A driver that ends in order sends a byte, and keeps the pipe open for as long as it waits."""
    while os.read(0, 1):
        ending.set()
    ending.set()
    time.sleep(ORPHAN_SECONDS)
    _leave(1)


def _leave(status: int) -> NoReturn:
    """W&B's own service process goes too. It would linger while it had anything to send."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(status)


if __name__ == "__main__":
    _DRIVER = os.dup(1)
    os.dup2(2, 1)
    redaction.guard(sys.stdout)
    redaction.guard(sys.stderr)
    threading.Thread(target=_watch_driver, args=[ended := threading.Event()], daemon=True).start()
    try:
        given = Job(**json.loads(sys.argv[2]))
        follow(_sink(sys.argv[1], given), given, ended)
    except Exception as failure:
        traceback.print_exc()
        _tell("failed", describe(failure))
    _leave(0)
