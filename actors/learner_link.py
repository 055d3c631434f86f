"""Passes the driver's commands to the Train workers, to which Ray Train gives no handles."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import ray

from rollmesh.utils import tracing


@dataclass(frozen=True)
class WorkerStarted:
    """Here, since the link unpickles it, and would import torch with the workers' module."""

    description: str
    node: str
    gpu: str


@dataclass(frozen=True)
class Command:
    """`work` refers to a function of a `LearnerWorker`. It travels by the object store, as its result does."""

    label: str
    work: ray.ObjectRef


@dataclass(frozen=True)
class Done:
    """The reply to a `Command`; the first worker's has the result. Ray would fetch a reference that is passed bare."""

    result: ray.ObjectRef | None


@ray.remote(max_concurrency=10_000)
class LearnerLink:
    """Commands are numbered. Number 0 has no content: its replies say that the workers have started."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._commands: dict[int, Command | None] = {}
        self._replies: dict[int, dict[int, Any]] = defaultdict(dict)
        self._changed = asyncio.Condition()
        self._reservation: Any = None

    async def note_reservation(self, reservation: Any) -> None:
        async with self._changed:
            self._reservation = reservation
            self._changed.notify_all()

    async def reservation(self) -> Any:
        """The workers' placement group, once one of them runs."""
        async with self._changed:
            return await self._changed.wait_for(lambda: self._reservation)

    async def ask(self, number: int, command: Command | None) -> tuple[list[Any], list[tracing.Event]]:
        """Every worker's reply, by rank; or the first exception alone, since the others may now wait for ever."""
        replies = self._replies[number]

        def errors() -> list[Any]:
            return [reply for reply in replies.values() if isinstance(reply, Exception)]

        async with self._changed:
            self._commands[number] = command
            self._changed.notify_all()
            await self._changed.wait_for(lambda: len(replies) == self._workers or errors())
        return errors()[:1] or [replies[rank] for rank in range(self._workers)], tracing.drain()

    async def exchange(self, rank: int, number: int, reply: Any, events: list[tracing.Event]) -> Command | None:
        """Hand in the reply to one command, and wait for the next."""
        tracing.adopt(events)
        async with self._changed:
            self._replies[number][rank] = reply
            if len(self._replies[number]) == self._workers:
                self._commands.pop(number, None)
                self._replies.pop(number - 1, None)
            self._changed.notify_all()
            await self._changed.wait_for(lambda: number + 1 in self._commands)
        return self._commands[number + 1]
