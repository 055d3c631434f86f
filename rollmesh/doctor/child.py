"""Runs checks in a process of their own, so that one which blocks or crashes takes no other with it.

For a check that holds a machine, the end of that process is also the fence: after it, nothing more can be sent.
"""

import asyncio
import logging
import os
import pickle
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import psutil

from rollmesh.doctor.findings import Finding, Verdict
from rollmesh.utils.process import LocalProcess
from rollmesh.utils.redaction import describe

_START_SECONDS = 300
_GRACE_SECONDS = 2
_LINE_BYTES = 2**24


class Stage(NamedTuple):
    """What is being done, its deadline in seconds, and the remedy should it fail."""

    what: str
    limit: float
    remedy: str

    def failed(self, why: str) -> Finding:
        return Finding(Verdict.FAILED, self.what, why, self.remedy)


class Parent:
    """The child's way to report."""

    def __init__(self, pipe: BinaryIO, stage: Stage) -> None:
        self._pipe, self.stage = pipe, stage

    def begin(self, stage: Stage) -> None:
        # The kernel ends a child that overruns, whatever blocks it and whatever has become of its parent.
        signal.setitimer(signal.ITIMER_REAL, stage.limit + _GRACE_SECONDS)
        self.stage = stage
        self.tell(stage)

    def tell(self, item: Any) -> None:
        with suppress(BrokenPipeError):  # with the parent gone, the work still ends properly and frees its machine
            self._pipe.write(pickle.dumps(item).hex().encode() + b"\n")


async def in_child(what: str, work: Callable[..., Awaitable[None]], *args: Any, **variables: str) -> list[Any]:
    """All that `work(parent, *args)` tells. If it does not end well, a failure of its last stage follows."""
    stage, told = Stage(what, _START_SECONDS, "Check that this Python can import rollmesh and the task's `env`."), []
    pipe, command = asyncio.subprocess.PIPE, [sys.executable, "-P", "-m", "rollmesh.doctor"]
    child = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, limit=_LINE_BYTES, env=os.environ | variables
    )
    assert child.stdin and child.stdout
    process = LocalProcess.of(child.pid)
    child.stdin.write(pickle.dumps((stage, work, args)))
    child.stdin.close()
    try:
        while line := await asyncio.wait_for(child.stdout.readline(), stage.limit + 2 * _GRACE_SECONDS):
            if isinstance(item := pickle.loads(bytes.fromhex(line.decode())), Stage):
                stage = item
            else:
                told.append(item)
        status = await child.wait()
    except TimeoutError:
        await asyncio.to_thread(process.kill)
        status = -signal.SIGALRM
    if status == -signal.SIGALRM:
        told.append(stage.failed(f"no answer within {stage.limit:g} s"))
    elif status:
        told.append(stage.failed(f"its process ended with status {status}"))
    return told


def serve() -> None:
    stage, work, args = pickle.load(sys.stdin.buffer)
    parent = Parent(open(os.dup(1), "wb", buffering=0), stage)  # noqa: SIM115
    os.dup2(2, 1)  # environments print
    logging.getLogger("rollmesh").addHandler(logging.NullHandler())

    async def main() -> None:
        try:
            parent.begin(stage)
            await work(parent, *args)
        except asyncio.CancelledError:
            parent.tell(parent.stage.failed("interrupted"))
        except Exception as error:
            parent.tell(parent.stage.failed(describe(error)))
        sys.stdout.flush()
        for child in psutil.Process().children(recursive=True):  # what a leaky environment has left
            with suppress(psutil.Error):
                child.kill()
        os._exit(0)  # an environment's threads must not keep the process, and so the machine

    asyncio.run(main())
