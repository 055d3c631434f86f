"""The EnvProxy: the one way to every environment, and the client that the Collector uses."""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ray

from rollmesh.actors.common import brief, log_to, on_node, this_node
from rollmesh.actors.ray_compat import get_replica_context
from rollmesh.actors.session import RuntimeEnv, Session
from rollmesh.actors.telemetry import Meter
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.errors import EnvFault, Fault, SessionLost
from rollmesh.harness.guard import time_limit
from rollmesh.harness.host_lock import BEATS
from rollmesh.serve import viewer
from rollmesh.serve.common import Batched, keep_replica_on_loopback, streaming
from rollmesh.serve.machine_scheduler import MachineScheduler
from rollmesh.serve.session_pool import SessionPool, SessionProcess, Slot
from rollmesh.types import Outcome, Progress, ResetResult, Transcript
from rollmesh.utils.batched_rpc import Answers, BatchedRpc, answer
from rollmesh.utils.process_tuning import collect_rarely
from rollmesh.utils.redaction import redact

log = logging.getLogger(__name__)

OPEN_POLL_SECONDS = 5
PROXY_SECONDS = 120
"""What the proxy may add to a call's own deadline, a restart included."""


@dataclass
class _Open:
    """`calls` are on their way, and `missed` counts heartbeats since the client last named the session."""

    task: str
    placing: asyncio.Task[Slot]
    exits: AsyncExitStack
    closing: asyncio.Task[None] | None = None
    expiring: asyncio.Task[None] | None = None
    calls: int = 0
    missed: int = 0


class EnvProxy(Batched):
    """The app's ingress. It is handed the Policy deployments only so that Serve makes them part of the same app."""

    def __init__(
        self,
        tasks: Mapping[str, Task],
        machines: Mapping[str, Sequence[Machine]],
        home: Sequence[Any],
        logs: str,
        viewed: bool,
        _policies: Sequence[Any],
    ) -> None:
        keep_replica_on_loopback()
        log_to(logs, "envproxy")
        collect_rarely()
        if viewed:
            viewer.mount(Path(logs))
        self._tasks, self._needs = tasks, machines
        # `home` is an object reference, since the driver's variables must not be stored with the deployment.
        self._session_args = tasks, home[0], logs
        self._open: dict[str, _Open] = {}
        self._stopping = False
        self._app = get_replica_context().app_name
        pooled = any(not (machines[name] or tasks[name].isolated) for name in machines)
        self._hosts = SessionPool(self._start_host, min(4, max(1, (os.cpu_count() or 1) // 2)) if pooled else 0)
        self._machines = MachineScheduler(self._start_host, tasks, machines, Meter(self._app))

    async def handle(self, calls: list[tuple[Any, ...]]) -> AsyncIterator[Answers]:
        """Each call is "open", "reset", "step", "finish", "score_group" or "close", a session id, and more.

        "keep" takes the ids of all the sessions that the caller still uses. "begin" is "open" and "reset", and "end"
        is "finish" and "close": each saves a round trip in which a machine would stand idle.
        """
        async for answers in answer(calls, lambda call: self._dispatch(*call)):
            yield answers

    async def check_health(self) -> None:
        """Serve calls this every two seconds, which is as often as the gauges need setting."""
        self._machines.report()

    async def shut_down(self) -> None:
        """Close every environment and return every lease."""
        self._stopping = True
        await asyncio.gather(*map(self._close, list(self._open)), return_exceptions=True)
        await self._machines.stop()

    async def _dispatch(self, operation: str, session: Any, *args: Any) -> Any:
        if operation == "keep":
            for kept in self._open.keys() & session:
                self._open[kept].missed = 0
            return None
        if operation == "open":
            return await self._place(session, *args)
        if operation == "begin":
            task, isolated, *item = args
            return await self._dispatch("reset", session, *item) if await self._place(session, task, isolated) else None
        if operation == "end":
            outcome = await self._dispatch("finish", session)
            try:
                await self._close(session)
            except Fault as error:  # the score stands
                log.warning("%s", error)
            return outcome
        if operation == "close":
            return await self._close(session)
        entry = self._open.get(session)
        if entry is None or entry.closing:
            raise Fault("the EnvProxy has no such session: it was closed or fell silent, or the proxy has restarted")
        place = entry.placing.result()
        if operation in ("reset", "score_group"):
            args = entry.task, place.machine, *args
        place.clean = False
        entry.calls += 1
        started = time.monotonic()
        try:
            return await self._call(entry.task, place, operation, session, *args)
        except Fault as error:
            fault = error
            if isinstance(error, SessionLost) and place.fenced and await place.fenced():
                fault = EnvFault(f"{error}; it had lost its lease")  # so the death is not the action's doing
            if operation == "reset":
                fault.machine = place.machine.name if place.machine else None
                fault.reset_seconds = time.monotonic() - started
            raise fault from None
        finally:
            entry.calls -= 1

    async def _place(self, session: str, task: str, isolated: bool) -> bool:
        """False while there is no place yet. The caller asks again, so that a long wait holds no request open."""
        if self._stopping:
            raise Fault("the run is stopping")
        if session not in self._open:
            if self._needs[task]:
                placing = self._machines.leased(task)
            elif isolated or self._tasks[task].isolated:
                placing = self._hosts.isolated(task, retry=not self._tasks[task].isolated)
            else:
                placing = self._hosts.pooled(task)
            exits = AsyncExitStack()
            self._open[session] = _Open(task, asyncio.create_task(exits.enter_async_context(placing)), exits)
            if self._needs[task]:
                self._open[session].expiring = asyncio.create_task(self._expire(session, self._open[session]))
        entry = self._open[session]
        await asyncio.wait([entry.placing], timeout=OPEN_POLL_SECONDS)
        if entry.closing:  # a client that was only frozen starts afresh, and loses no attempt
            await asyncio.wait([entry.closing])
            return False
        if entry.placing.done() and (error := entry.placing.exception()):
            await self._close(session)
            raise error
        return entry.placing.done()

    async def _expire(self, session: str, entry: _Open) -> None:
        """Take the machine back from a client that has frozen, or has given up without its "close" arriving."""
        while entry.missed < BEATS:
            await asyncio.sleep(self._tasks[entry.task].timeouts.silence / BEATS)
            entry.missed += 1
        with suppress(Fault):
            await self._close(session)

    async def _close(self, session: str) -> None:
        if entry := self._open.get(session):
            entry.closing = entry.closing or asyncio.create_task(self._vacate(session, entry))
            await asyncio.shield(entry.closing)

    async def _vacate(self, session: str, entry: _Open) -> None:
        entry.placing.cancel()
        if entry.expiring:
            entry.expiring.cancel()
        try:
            (place,) = await asyncio.gather(entry.placing, return_exceptions=True)
            if isinstance(place, Slot) and place.host.alive:
                place.clean, idle = False, not entry.calls  # "close" could overtake a call that is on its way
                place.clean = await self._call(entry.task, place, "close", session) and idle
        finally:
            await entry.exits.aclose()
            self._open.pop(session, None)

    async def _call(self, task: str, place: Slot, operation: str, *args: Any) -> Any:
        label = f"{self._tasks[task].env}.{operation}" + (f" on machine {place.machine.name}" if place.machine else "")
        return await place.host.call(label, time_limit(self._tasks[task], place.machine, operation), operation, *args)

    def _start_host(self, machine: str | None = None) -> SessionProcess:
        name = f"{self._app}-Session-{redact(machine) + '-' if machine else ''}{uuid.uuid4().hex[:8]}"
        actor = Session.options(name=name, **on_node(this_node())).remote(*self._session_args)  # type: ignore[attr-defined]
        return SessionProcess(actor, singly=machine is not None)


def share_home() -> list[Any]:
    """In the driver: the EnvProxy's `home` argument."""
    return [ray.put(RuntimeEnv.current())]


class EnvProxyClient:
    """`Sessions`, through the proxy. A `brisk` session waits for its place in `reset`, and closes in `finish`."""

    def __init__(self, handle: Any, tasks: Mapping[str, Task], brisk: bool = False) -> None:
        self._handle, self._tasks, self._brisk = handle, tasks, brisk
        self._in_use: set[str] = set()
        self._keeping: asyncio.Task[None] | None = None

    async def open(self, task: str, isolated: bool) -> "RemoteSession":
        self._keeping = self._keeping or asyncio.create_task(self._keep())
        if self._brisk:
            return _BriskSession(self._relay, self._tasks[task], self._in_use, (task, isolated))
        session = RemoteSession(self._relay, self._tasks[task], self._in_use)
        try:
            while not await session.call("open", OPEN_POLL_SECONDS, task, isolated):
                pass
        except asyncio.CancelledError:
            await asyncio.gather(session.close(), return_exceptions=True)
            raise
        except Exception:
            session.abandon()
            raise
        return session

    async def _keep(self) -> None:
        silence = min(task.timeouts.silence for task in self._tasks.values())
        while True:
            await asyncio.sleep(2 * silence / BEATS)
            if self._in_use:
                with suppress(Fault, TimeoutError):
                    await self._relay.call(("keep", set(self._in_use)), silence / 2)

    @cached_property
    def _relay(self) -> BatchedRpc:
        return BatchedRpc(streaming(self._handle), lambda error: Fault(f"the EnvProxy failed: {brief(error)}"))


class RemoteSession:
    def __init__(self, relay: BatchedRpc, task: Task, in_use: set[str]) -> None:
        self._relay, self._limits, self._in_use = relay, task.timeouts, in_use
        self._id = uuid.uuid4().hex
        in_use.add(self._id)

    async def reset(self, seed: int, progress: Progress | None = None) -> ResetResult:
        return await self.call("reset", self._limits.restore + self._limits.reset, seed, progress)

    async def score_group(
        self, seed: int, episodes: Sequence[Transcript], progress: Progress | None = None
    ) -> list[Outcome | None]:
        return await self.call("score_group", self._limits.finish, seed, episodes, progress)

    async def step(self, reply: str) -> Outcome:
        return await self.call("step", self._limits.step, reply)

    async def finish(self) -> Outcome | None:
        return await self.call("finish", self._limits.finish)

    async def close(self) -> None:
        self.abandon()
        await self.call("close", self._limits.close)

    def abandon(self) -> None:
        """The proxy soon takes back a machine that the session holds, even if no call reaches it."""
        self._in_use.discard(self._id)

    async def call(self, operation: str, limit: float, *args: Any) -> Any:
        try:
            return await self._relay.call((operation, self._id, *args), limit + PROXY_SECONDS)
        except TimeoutError:
            raise Fault(f"the EnvProxy gave no answer to {operation} within {limit + PROXY_SECONDS:g} s") from None


class _BriskSession(RemoteSession):
    def __init__(self, relay: BatchedRpc, task: Task, in_use: set[str], where: tuple[str, bool]) -> None:
        super().__init__(relay, task, in_use)
        self._where, self._closed = where, False

    async def score_group(
        self, seed: int, episodes: Sequence[Transcript], progress: Progress | None = None
    ) -> list[Outcome | None]:
        while not await self.call("open", OPEN_POLL_SECONDS, *self._where):
            pass
        return await super().score_group(seed, episodes, progress)

    async def reset(self, seed: int, progress: Progress | None = None) -> ResetResult:
        limit = OPEN_POLL_SECONDS + self._limits.restore + self._limits.reset
        while not (opening := await self.call("begin", limit, *self._where, seed, progress)):
            pass
        return opening

    async def finish(self) -> Outcome | None:
        outcome = await self.call("end", self._limits.finish + self._limits.close)
        self._closed = True
        return outcome

    async def close(self) -> None:
        self.abandon()
        if not self._closed:
            await super().close()
