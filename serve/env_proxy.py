"""The EnvProxy: the one way to every environment, and the client that the Collector uses."""

import asyncio
import logging
import math
import os
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, assert_never

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from rollmesh.actors import messages
from rollmesh.actors.common import brief, log_to, on_node, this_node
from rollmesh.actors.messages import RemoteCall, Reply
from rollmesh.actors.ray_compat import get_replica_context
from rollmesh.actors.session import RuntimeEnv, Session
from rollmesh.actors.telemetry import Meter
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.data.stamps import Stamps
from rollmesh.errors import EnvFault, Fault, SessionLost
from rollmesh.harness.guard import time_limit
from rollmesh.harness.host_lock import BEATS
from rollmesh.old_names.session_calls import OldCall, to_proxy
from rollmesh.serve import viewer
from rollmesh.serve.common import Batched, keep_replica_on_loopback, streaming
from rollmesh.serve.machine_scheduler import MachineScheduler
from rollmesh.serve.placed_proxies import PlacedProxies, ProxyLink
from rollmesh.serve.session_pool import SessionPool, Slot
from rollmesh.serve.session_process import SessionProcess
from rollmesh.types import Outcome, Progress, ResetResult, Transcript
from rollmesh.utils.batched_rpc import Answers, BatchedRpc, answer
from rollmesh.utils.process_tuning import collect_rarely
from rollmesh.utils.redaction import redact

log = logging.getLogger(__name__)

OPEN_POLL_SECONDS = 5
PROXY_SECONDS = 120
"""What the proxy may add to a call's own deadline, a restart included."""
BRIEF_SECONDS = 10
"""A longer episode is closed by a call of its own, so that its score is in the episode log before a slow close."""


@dataclass
class _Open:
    """`calls` are on their way, and `missed` counts heartbeats since the client last named the session."""

    task: str
    acquiring: asyncio.Task[Slot]
    exits: AsyncExitStack
    closing: asyncio.Task[None] | None = None
    expiring: asyncio.Task[None] | None = None
    calls: int = 0
    missed: int = 0


class EnvProxy(Batched):
    """The app's ingress. It is handed the Policy deployments only so that Serve makes them part of the same app.

    Tasks with a `placement` have proxies of their own, the `others`, which clients call directly.
    """

    def __init__(
        self,
        tasks: Mapping[str, Task],
        machines: Mapping[str, Sequence[Machine]],
        runtime_env: Sequence[Any],
        logs: str,
        viewed: bool,
        _policies: Sequence[Any],
        pool_size: int | None = None,
        others: Sequence[Any] = (),
    ) -> None:
        keep_replica_on_loopback()
        log_to(logs, "envproxy")
        collect_rarely()
        if viewed:
            viewer.mount(Path(logs))
        self._tasks, self._needs, self._others = tasks, machines, others
        # `runtime_env` is an object reference: the driver's variables must not be stored with the deployment.
        self._session_args = tasks, runtime_env[0], logs
        self._open: dict[str, _Open] = {}
        self._stopping = False
        self._app = get_replica_context().app_name
        pooled = any(not (machines[name] or tasks[name].isolated) for name in machines)
        pool_size = pool_size or min(4, max(1, (os.cpu_count() or 1) // 2))
        self._pool = SessionPool(self._start_process, pool_size if pooled else 0)
        self._machines = MachineScheduler(self._start_process, tasks, machines, Meter(self._app))

    async def handle(self, calls: list[messages.ToProxy | OldCall]) -> AsyncIterator[Answers]:
        async for answers in answer(calls, lambda call: self._dispatch(to_proxy(call))):
            yield answers

    async def check_health(self) -> None:
        """Serve calls this every two seconds, which is as often as the gauges need setting."""
        self._machines.report()

    async def close_all(self, owner: str = "") -> None:
        await asyncio.gather(self._close_own(owner), *(self._tell(other, "close_all", owner) for other in self._others))

    async def shut_down(self) -> None:
        """Close every environment and return every lease."""
        self._stopping = True
        elsewhere = asyncio.gather(*(self._tell(other, "shut_down") for other in self._others))
        await self._close_own()
        await self._machines.stop()
        await elsewhere

    async def _close_own(self, owner: str = "") -> None:
        sessions = [session for session in self._open if session.startswith(owner)]
        await asyncio.gather(*map(self._close, sessions), return_exceptions=True)

    async def _tell(self, other: Any, method: str, *arguments: str) -> None:
        """Unless its node is gone."""
        limits = [task.timeouts for task in self._tasks.values()]
        with suppress(RayError, RayServeException, TimeoutError):
            await asyncio.wait_for(other.check_health.remote(), max(one.silence for one in limits))
            await asyncio.wait_for(getattr(other, method).remote(*arguments), max(one.close for one in limits) + 5)

    async def _dispatch(self, message: messages.ToProxy) -> object:
        match message:
            case messages.Open(session, request):
                return await self._open_session(session, request)
            case messages.Reset(session):
                if message.slot and not await self._open_session(session, message.slot):
                    return None
                return await self._forward(message)
            case messages.Step() | messages.ScoreGroup():
                return await self._forward(message)
            case messages.Watch():
                return await self._watch(message)
            case messages.Finish(session, close):
                outcome = await self._forward(message)
                if close:
                    try:
                        await self._close(session)
                    except Fault as error:  # the score stands
                        log.warning("%s", error)
                return outcome
            case messages.Close(session):
                await self._close(session)
            case messages.KeepAlive(sessions):
                for kept in self._open.keys() & sessions:
                    self._open[kept].missed = 0
            case _:
                assert_never(message)
        return None

    async def _forward(self, call: messages.EpisodeCall) -> object:
        entry = self._open.get(call.session)
        if entry is None or entry.closing:
            raise Fault("the EnvProxy has no such session: it was closed or fell silent, or the proxy has restarted")
        slot = entry.acquiring.result()
        slot.clean = False
        entry.calls += 1
        started = time.monotonic()
        try:
            message: RemoteCall[Any] = call
            if isinstance(call, messages.Reset | messages.ScoreGroup):
                message = messages.CreateEnv(entry.task, slot.machine, call)
            return await self._send(entry.task, slot, call.name, message)
        except Fault as error:
            fault = error
            if isinstance(error, SessionLost) and slot.fenced and await slot.fenced():
                fault = EnvFault(f"{error}; it had lost its lease")  # so the death is not the action's doing
            if isinstance(call, messages.Reset):
                fault.machine = slot.machine.name if slot.machine else None
                fault.reset_seconds = time.monotonic() - started
            raise fault from None
        finally:
            entry.calls -= 1

    async def _watch(self, call: messages.Watch) -> bool:
        """It acts on nothing, so it is none of the `calls` that leave a slot unclean. A step or a close ends it."""
        entry = self._open.get(call.session)
        if entry is None or entry.closing:
            return False
        return await entry.acquiring.result().process.send(call.name, math.inf, call)

    async def _open_session(self, session: str, request: messages.SlotRequest) -> bool:
        """False while there is no slot yet."""
        task = request.task
        if self._stopping:
            raise Fault("the run is stopping")
        if session not in self._open:
            if self._needs[task]:
                acquiring = self._machines.leased(task)
            elif request.isolated or self._tasks[task].isolated:
                acquiring = self._pool.isolated(task, retry=not self._tasks[task].isolated)
            else:
                acquiring = self._pool.pooled(task)
            exits = AsyncExitStack()
            self._open[session] = _Open(task, asyncio.create_task(exits.enter_async_context(acquiring)), exits)
            if self._needs[task]:
                self._open[session].expiring = asyncio.create_task(self._expire(session, self._open[session]))
        entry = self._open[session]
        await asyncio.wait([entry.acquiring], timeout=OPEN_POLL_SECONDS)
        if entry.closing:  # a client that was only frozen starts afresh, and loses no attempt
            await asyncio.wait([entry.closing])
            return False
        if entry.acquiring.done() and (error := entry.acquiring.exception()):
            await self._close(session)
            raise error
        return entry.acquiring.done()

    async def _expire(self, session: str, entry: _Open) -> None:
        """Take the machine back from a client that has frozen, or has given up without its `Close` arriving."""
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
        entry.acquiring.cancel()
        if entry.expiring:
            entry.expiring.cancel()
        try:
            (slot,) = await asyncio.gather(entry.acquiring, return_exceptions=True)
            if isinstance(slot, Slot) and slot.process.alive:
                slot.clean, idle = False, not entry.calls  # closing could overtake a call that is on its way
                slot.clean = await self._send(entry.task, slot, "close", messages.CloseEnv(session)) and idle
        finally:
            await entry.exits.aclose()
            self._open.pop(session, None)

    async def _send(self, task: str, slot: Slot, operation: str, message: RemoteCall[Reply]) -> Reply:
        label = f"{self._tasks[task].env}.{operation}" + (f" on machine {slot.machine.name}" if slot.machine else "")
        return await slot.process.send(label, time_limit(self._tasks[task], slot.machine, operation), message)

    def _start_process(self, machine: str | None = None) -> SessionProcess:
        name = f"{self._app}-Session-{redact(machine) + '-' if machine else ''}{uuid.uuid4().hex[:8]}"
        options = {"name": name, **on_node(this_node())}
        if ray.get_gpu_ids():  # which a placement has reserved for the environments
            options["runtime_env"] = {"env_vars": {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES"]}}
        actor = Session.options(**options).remote(*self._session_args)  # type: ignore[attr-defined]
        return SessionProcess(actor)


def share_runtime_env(data: Mapping[str, Stamps] | None = None) -> list[Any]:
    """In the driver: the EnvProxy's `runtime_env` argument."""
    return [ray.put(replace(RuntimeEnv.current(), data=data or {}, node=this_node()))]


class EnvProxyClient:
    """`Sessions`, through the proxy.

    With `fused` calls, a session waits for its slot in `reset` and closes in `finish`. Each saves a round trip in which
    a machine would stand idle. Without them, `open` waits, so that its caller can limit the wait alone.
    `placed` has the handles of the tasks that have proxies of their own. Its sessions' ids start with `owner`.
    """

    def __init__(
        self,
        handle: Any,
        tasks: Mapping[str, Task],
        fused: bool = False,
        placed: Mapping[str, Sequence[Any]] | None = None,
        owner: str = "",
    ) -> None:
        self._owner = owner
        self._handle, self._tasks, self._fused, self._placed = handle, tasks, fused, placed or {}
        self._in_use: set[str] = set()
        self._keeping: asyncio.Task[None] | None = None

    def owned_by(self, owner: str) -> "EnvProxyClient":
        return EnvProxyClient(self._handle, self._tasks, self._fused, self._placed, owner)

    async def open(self, task: str, isolated: bool) -> "RemoteSession":
        self._keeping = self._keeping or asyncio.create_task(self._keep())
        request = messages.SlotRequest(task, isolated)
        link = await self._placed_proxies[task].emptiest() if task in self._placed else None
        rpc, in_use = (link, link.in_use) if link else (self._rpc, self._in_use)
        if self._fused:
            return RemoteSession(rpc, self._tasks[task], in_use, request, self._owner)
        session = RemoteSession(rpc, self._tasks[task], in_use, owner=self._owner)
        try:
            await session.wait_for_slot(request)
        except asyncio.CancelledError:
            await asyncio.gather(session.close(), return_exceptions=True)
            raise
        except Exception:
            session.abandon()
            raise
        return session

    async def close_all(self) -> None:
        """Every session of this owner, for the successor of a client that has died."""
        limit = max(task.timeouts.close for task in self._tasks.values()) + PROXY_SECONDS
        with suppress(RayError, TimeoutError):  # then the proxy has died too, and its sessions with it
            async with asyncio.timeout(limit):
                await self._handle.close_all.remote(self._owner)

    async def _keep(self) -> None:
        silence = min(task.timeouts.silence for task in self._tasks.values())
        while True:
            await asyncio.sleep(2 * silence / BEATS)
            if self._in_use:
                with suppress(Fault, TimeoutError):
                    await self._rpc.call(messages.KeepAlive(frozenset(self._in_use)), silence / 2)

    @cached_property
    def _placed_proxies(self) -> dict[str, PlacedProxies]:
        return {task: PlacedProxies(task, own, self._tasks[task].timeouts) for task, own in self._placed.items()}

    @cached_property
    def _rpc(self) -> BatchedRpc:
        return BatchedRpc(streaming(self._handle), lambda error: Fault(f"the EnvProxy failed: {brief(error)}"))


class RemoteSession:
    """Given the `slot` to ask for, it fuses its calls: the first one opens it, and `finish` closes a brief one."""

    def __init__(
        self,
        rpc: BatchedRpc | ProxyLink,
        task: Task,
        in_use: set[str],
        slot: messages.SlotRequest | None = None,
        owner: str = "",
    ) -> None:
        self.id = owner + uuid.uuid4().hex
        self._rpc, self._limits, self._in_use, self._slot = rpc, task.timeouts, in_use, slot
        self._closed, self._began = False, time.monotonic()
        in_use.add(self.id)

    async def wait_for_slot(self, request: messages.SlotRequest) -> None:
        while not await self.send(OPEN_POLL_SECONDS, messages.Open(self.id, request)):
            pass

    async def reset(self, seed: int, progress: Progress | None = None) -> ResetResult:
        limit = self._limits.restore + self._limits.reset + (OPEN_POLL_SECONDS if self._slot else 0)
        while not (result := await self.send(limit, messages.Reset(self.id, seed, progress, self._slot))):
            pass
        self._began = time.monotonic() - result.reset_seconds
        return result

    async def score_group(
        self, seed: int, episodes: Sequence[Transcript], progress: Progress | None = None
    ) -> list[Outcome | None]:
        if self._slot:
            await self.wait_for_slot(self._slot)
        return await self.send(self._limits.finish, messages.ScoreGroup(self.id, seed, episodes, progress))

    async def step(self, reply: str) -> Outcome:
        return await self.send(self._limits.step, messages.Step(self.id, reply))

    async def given_up(self) -> bool:
        return await self.send(math.inf, messages.Watch(self.id))

    async def finish(self) -> Outcome | None:
        close = self._slot is not None and time.monotonic() - self._began < BRIEF_SECONDS
        limit = self._limits.finish + (self._limits.close if close else 0)
        outcome = await self.send(limit, messages.Finish(self.id, close))
        self._closed = close
        return outcome

    async def close(self) -> None:
        self.abandon()
        if not self._closed:
            await self.send(self._limits.close, messages.Close(self.id))

    def abandon(self) -> None:
        """The proxy soon takes back a machine that the session holds, even if no call reaches it."""
        self._in_use.discard(self.id)

    async def send(self, limit: float, message: RemoteCall[Reply]) -> Reply:
        try:
            return await self._rpc.call(message, limit + PROXY_SECONDS)
        except TimeoutError:
            raise Fault(f"the EnvProxy gave no answer to {message.name} within {limit + PROXY_SECONDS:g} s") from None
