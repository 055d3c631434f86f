"""Shares the EnvProxy's Session processes out among episodes."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass

import psutil

from rollmesh.config.schema import Machine
from rollmesh.serve.session_process import SessionProcess

log = logging.getLogger(__name__)

MAX_ISOLATED_RETRIES = 8
MAX_FOR_BLOCKING = 16


@dataclass
class Slot:
    """Where one episode is played.

    Its user sets `clean` once the episode has closed with every call answered. On a machine, `fenced` tells whether a
    Session that has died had lost its lease first.
    """

    process: SessionProcess
    machine: Machine | None = None
    clean: bool = False
    fenced: Callable[[], Awaitable[bool]] | None = None


class SessionPool:
    """Slots for episodes that need no machine. Those of a task that blocks are spread over further processes."""

    def __init__(self, start: Callable[[], SessionProcess], pool_size: int) -> None:
        self._start = start
        self._pool = [start() for _ in range(pool_size)]
        self._turn = 0
        self._blocking: set[str] = set()
        self._further: list[SessionProcess] = []
        self._most_further = 0
        self._tenants: Counter[SessionProcess] = Counter()
        self._idle: list[SessionProcess] = []
        self._retry_slots = asyncio.Semaphore(MAX_ISOLATED_RETRIES)

    @asynccontextmanager
    async def pooled(self, task: str) -> AsyncIterator[Slot]:
        process = self._emptiest() if self._blocks(task) else self._next_in_turn()
        self._tenants += Counter([process])
        try:
            await process.load(task)
            yield Slot(process)
        finally:
            self._tenants -= Counter([process])

    @asynccontextmanager
    async def isolated(self, task: str, retry: bool) -> AsyncIterator[Slot]:
        """A process for this episode alone, and a new one unless it is a retry.

        Retries queue, or one dead pool would start a process for each tenant.
        """
        async with self._retry_slots if retry else nullcontext():
            slot = Slot(self._idle.pop() if retry and self._idle else self._start())
            try:
                await slot.process.load(task)
                yield slot
            finally:
                if retry and slot.clean and slot.process.alive:
                    self._idle.append(slot.process)
                else:
                    await slot.process.kill()

    def _next_in_turn(self) -> SessionProcess:
        index = self._turn = (self._turn + 1) % len(self._pool)
        if not self._pool[index].alive:
            self._pool[index] = self._start()
        return self._pool[index]

    def _emptiest(self) -> SessionProcess:
        self._further = [process for process in self._further if process.alive]
        if len(self._further) < self._most_further and all(self._tenants[process] for process in self._further):
            self._further.append(self._start())
        return min(self._further, key=self._tenants.__getitem__)

    def _blocks(self, task: str) -> bool:
        for process in self._pool:
            if task in process.blocking - self._blocking:
                self._blocking.add(task)
                self._most_further = max(self._most_further, _copies_that_fit(process))
                log.warning("task %s blocks its process, so it gets up to %d of them", task, self._most_further)
        return task in self._blocking


def _copies_that_fit(session: SessionProcess) -> int:
    """In half of the free memory."""
    with suppress(psutil.Error):
        if session.process:
            size = psutil.Process(session.process.pid).memory_info().rss
            return max(1, min(MAX_FOR_BLOCKING, psutil.virtual_memory().available // 2 // size))
    return 1
