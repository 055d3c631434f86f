"""What all of the mesh's Ray processes share."""

import asyncio
import os
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rollmesh.actors.log_spool import open_spool
from rollmesh.errors import InputError, Lost, RunError
from rollmesh.utils import tracing
from rollmesh.utils.console import divert_output, guard_output
from rollmesh.utils.process import LocalProcess
from rollmesh.utils.redaction import describe


def on_node(node_id: str) -> dict[str, Any]:
    """Options for an actor that runs on this node and reserves nothing there."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def log_to(folder: str, name: str) -> None:
    """Trace under this name, and log into the run folder; or, if this node does not see that, into a spool."""
    tracing.start(name)
    guard_output()
    if os.path.isdir(folder):
        divert_output(Path(folder) / f"{name}.log")
    elif ray.is_initialized():
        divert_output(open_spool(folder) / f"{name}.log")


def brief(error: BaseException) -> str:
    """One line for an error that Ray may have wrapped in tracebacks."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return describe(error).splitlines()[0]


async def reply_of(part: str, call: Awaitable[Any], limit: float | None = None) -> Any:
    """Await a remote call that the run cannot do without. rollmesh's own errors arrive as themselves.

    A part that has died or does not answer is `Lost`.
    """
    try:
        async with asyncio.timeout(limit):
            return await call
    except RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise RunError(f"the {part} failed: {brief(error)}") from error
    except RayError as error:
        raise Lost(f"the {part} failed: {brief(error)}") from error
    except TimeoutError:
        raise Lost(f"the {part} gave no answer within {limit:g} s") from None


@dataclass(frozen=True)
class Process(LocalProcess):
    """A process of the cluster. Its methods work on its own node only."""

    node: str

    @classmethod
    def current(cls) -> "Process":
        own = LocalProcess.of(os.getpid())
        return cls(own.pid, own.started, this_node())
