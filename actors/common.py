"""What all of the mesh's Ray processes share."""

import asyncio
import os
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from rollmesh.console import divert_output
from rollmesh.errors import InputError, RunError, describe


def on_node(node_id: str) -> dict[str, Any]:
    """Options for an actor that runs on this node and reserves nothing there."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def log_to(folder: str, name: str) -> None:
    """Log into the run folder where this node has it. Elsewhere Ray's own log files keep the output."""
    if os.path.isdir(folder):
        divert_output(Path(folder) / f"{name}.log")


def brief(error: BaseException) -> str:
    """One line for an error that Ray may have wrapped in tracebacks."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return describe(error).splitlines()[0]


async def reply_of(part: str, call: Awaitable[Any], limit: float | None = None) -> Any:
    """Await a remote call that the run cannot do without. rollmesh's own errors arrive as themselves."""
    try:
        async with asyncio.timeout(limit):
            return await call
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise RunError(f"the {part} failed: {brief(error)}") from error
    except TimeoutError:
        raise RunError(f"the {part} gave no answer within {limit:g} s") from None


@dataclass(frozen=True)
class Process:
    """A process of the cluster. Its start time tells it from a later one with the same pid."""

    node: str
    pid: int
    started: float

    @classmethod
    def current(cls) -> "Process":
        return cls(this_node(), os.getpid(), _since_boot(psutil.Process()))

    def kill(self, limit: float = 10) -> bool:
        """On its own node: SIGKILL it and its children, which works on a frozen process too. True once all are gone."""
        try:
            process = psutil.Process(self.pid)
            if abs(_since_boot(process) - self.started) > 0.5:
                return True
            process.suspend()  # so that it starts no child that we would miss
            family = [process, *process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return True
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        deadline = time.monotonic() + limit
        while any(map(_alive, family)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True


def _since_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # unlike either of them, unmoved by setting the clock


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
