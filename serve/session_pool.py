"""The EnvProxy's Session processes: starting them, holding them to deadlines, and sharing them out."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from rollmesh.actors.common import Process, brief
from rollmesh.actors.messages import LoadEnv, Ping, RemoteCall, Reply, ToSession
from rollmesh.config.schema import Machine
from rollmesh.errors import EnvTimeout, SessionLost
from rollmesh.harness.host_lock import BEATS
from rollmesh.utils.batched_rpc import Answers, BatchedRpc

START_SECONDS = 300
GRACE_SECONDS = 2
"""How long after a deadline a Session may take to report the timeout itself, before it is taken for blocked."""
MAX_ISOLATED_RETRIES = 8


class SessionProcess:
    """One Session actor, on the EnvProxy's own node."""

    def __init__(self, actor: Any, singly: bool = False) -> None:
        self.alive = True
        self._actor = actor
        self._process: Process | None = None
        self._rpc = BatchedRpc(self._send_batch, self._lost, singly)
        self._loaded: dict[str, asyncio.Task[None]] = {}

    async def load(self, task: str) -> None:
        """Wait until the process is up and has imported the task's environment."""
        if task not in self._loaded:
            self._loaded[task] = asyncio.create_task(self._load(task))
        await asyncio.shield(self._loaded[task])

    async def send(self, label: str, limit: float, message: RemoteCall[Reply]) -> Reply:
        try:
            return await self._rpc.call(message, limit + GRACE_SECONDS)
        except TimeoutError:
            await self.kill()
            raise EnvTimeout(f"{label} gave no answer within {limit:g} s, and its process was blocked") from None
        except SessionLost as error:
            raise SessionLost(f"{label}: {error}") from None

    async def send_with_pings(self, label: str, limit: float, silence: float, message: RemoteCall[Reply]) -> Reply:
        """For a call that runs none of the user's code, so that a process which falls silent can only be frozen."""
        waiting = asyncio.create_task(self.send(label, limit, message))
        try:
            while not (await asyncio.wait([waiting], timeout=silence / BEATS))[0]:
                await self.send(label, silence, Ping())
        except EnvTimeout:
            raise SessionLost(f"{label}: its process froze") from None
        finally:
            waiting.cancel()
        return waiting.result()

    async def kill(self) -> None:
        self.alive = False
        if self._process:
            await asyncio.to_thread(self._process.kill)
        ray.kill(self._actor)

    async def _load(self, task: str) -> None:
        try:
            async with asyncio.timeout(START_SECONDS):
                self._process = await self._actor.identify.remote()
        except (RayError, TimeoutError) as error:
            await self.kill()
            raise SessionLost(f"no Session started for task {task}: {brief(error)}") from None
        await self.send(f"importing the environment of task {task}", START_SECONDS, LoadEnv(task))

    async def _send_batch(self, calls: list[ToSession]) -> AsyncIterator[Answers]:
        if len(calls) == 1:
            yield await self._actor.handle_one.remote(calls[0])
            return
        async for reference in self._actor.handle.remote(calls):
            yield await reference

    def _lost(self, error: BaseException) -> SessionLost:
        self.alive = False
        return SessionLost(f"its process is gone ({brief(error)})")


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
    """Slots for episodes that need no machine."""

    def __init__(self, start: Callable[[], SessionProcess], pool_size: int) -> None:
        self._start = start
        self._pool = [start() for _ in range(pool_size)]
        self._turn = 0
        self._idle: list[SessionProcess] = []
        self._retry_slots = asyncio.Semaphore(MAX_ISOLATED_RETRIES)

    @asynccontextmanager
    async def pooled(self, task: str) -> AsyncIterator[Slot]:
        index = self._turn = (self._turn + 1) % len(self._pool)
        if not self._pool[index].alive:
            self._pool[index] = self._start()
        process = self._pool[index]
        await process.load(task)
        yield Slot(process)

    @asynccontextmanager
    async def isolated(self, task: str, retry: bool) -> AsyncIterator[Slot]:
        """A process for this episode alone. Retries queue, or one dead pool would start a process for each tenant."""
        async with self._retry_slots if retry else nullcontext():
            slot = Slot(self._idle.pop() if self._idle else self._start())
            try:
                await slot.process.load(task)
                yield slot
            finally:
                if slot.clean and slot.process.alive:
                    self._idle.append(slot.process)
                else:
                    await slot.process.kill()
