"""Gives waiting episodes, in order, whichever of their machines comes free first."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from rollmesh.actors.machine_lock import LockClient, Party, View, lock_client
from rollmesh.actors.messages import AcquireMachine, ProbeMachine, ReleaseMachine
from rollmesh.actors.telemetry import Meter
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.errors import EnvFault, Fault, InputError, SessionLost
from rollmesh.harness.host_lock import BEATS, HostLock
from rollmesh.serve.session_pool import Slot
from rollmesh.serve.session_process import SessionProcess
from rollmesh.utils import tracing
from rollmesh.utils.shutdown import in_thread

log = logging.getLogger(__name__)

_MAX_LOSSES = 2


@dataclass(eq=False)
class _Waiter:
    task: str
    slot: asyncio.Future[Slot]
    done: asyncio.Event = field(default_factory=asyncio.Event)
    failed_on: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Ticket:
    """The proxy's side of one lease."""

    lock: LockClient
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    async def keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(self.lock.silence / BEATS)
            await self._call("renew", self.id, Party.PROXY)

    async def give_up(self) -> None:
        await self._call("release", self.id, False)

    async def fenced(self) -> bool:
        """A long silence counts, since another command on the host may have been quicker than this cluster's lock."""
        view: View | None = await self._call("view")
        return not (view and view.state.held_by(self.id) and view.silent < self.lock.silence / 2)

    async def _call(self, *call: Any) -> Any:
        return await in_thread(lambda: self.lock.call(*call))


class MachineScheduler:
    """Each machine has one Session process, and one place at a time in its lock's queue, so jobs take turns."""

    def __init__(
        self,
        start: Callable[[str], SessionProcess],
        tasks: Mapping[str, Task],
        machines: Mapping[str, Sequence[Machine]],
        meter: Meter,
    ) -> None:
        self._start, self._tasks, self._meter = start, tasks, meter
        self._machines = {task: {machine.name: machine for machine in own} for task, own in machines.items()}
        self._waiters: list[_Waiter] = []
        self._processes: dict[str, SessionProcess] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._leasing: set[str] = set()
        self._lent: set[str] = set()

    @asynccontextmanager
    async def leased(self, task: str) -> AsyncIterator[Slot]:
        waiter = _Waiter(task, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        for name in self._machines[task]:
            if name not in self._serving or self._serving[name].done():
                self._serving[name] = asyncio.create_task(self._serve(name))
        try:
            asked, slot = time.monotonic(), await waiter.slot
            self._meter.observe("lease_wait_seconds", time.monotonic() - asked)
            yield slot
        finally:
            self._waiters.remove(waiter)
            waiter.done.set()

    def report(self) -> None:
        self._meter.set("queue_depth", sum(not waiter.slot.done() for waiter in self._waiters), queue="lease")
        for name in {name for own in self._machines.values() for name in own}:
            self._meter.set("machine_busy", int(name in self._lent), machine=name)

    async def stop(self) -> None:
        """Once every episode has closed: leave the queues, and wait until the leases are back."""
        for name in self._leasing:
            self._serving[name].cancel()
        await asyncio.gather(*self._serving.values(), return_exceptions=True)

    def _waiting_for(self, name: str) -> list[_Waiter]:
        return [waiter for waiter in self._waiters if not waiter.slot.done() and name in self._machines[waiter.task]]

    async def _serve(self, name: str) -> None:
        losses = 0
        while waiting := self._waiting_for(name):
            try:
                await self._take_turn(name, waiting[0].task)
                losses = 0
            except (Fault, InputError) as error:
                log.warning("%s", error)
                losses += 1
                # A Session lost between episodes is not the waiters' loss, unless it is the environment that kills it.
                if not isinstance(error, SessionLost) or losses > _MAX_LOSSES:
                    self._refuse(name, error)

    async def _take_turn(self, name: str, task: str) -> None:
        if name not in self._processes or not self._processes[name].alive:
            self._processes[name] = self._start(name)
        process, released = self._processes[name], False
        lock = lock_client(name, self._tasks[task].timeouts.silence)
        ticket = _Ticket(lock)
        renewing = asyncio.create_task(ticket.keep_renewing())
        try:
            with tracing.span("lease", machine=name):
                await self._lease(process, name, task, ticket)
            if await self._lend(process, name, ticket):
                await process.send_with_pings(f"releasing machine {name}", lock.limit, lock.silence, ReleaseMachine())
                released = True
        finally:
            renewing.cancel()
            if not released:
                await process.kill()
                with suppress(OSError):  # starts the machine's rest for other commands, even if this run now ends
                    HostLock(self._machines[task][name]).view()
                await ticket.give_up()
        if any(self._tasks[user].isolated for user in self._machines if name in self._machines[user]):
            await process.kill()

    async def _lease(self, process: SessionProcess, name: str, task: str, ticket: _Ticket) -> None:
        machine, limits = self._machines[task][name], self._tasks[task].timeouts
        self._leasing.add(name)
        try:
            for user in self._machines:
                if name in self._machines[user]:
                    await process.load(user)
            patience = 2 * limits.lease + (machine.settle or 0) + ticket.lock.limit  # the cluster's, then the host's
            acquire = AcquireMachine(task, machine, ticket.id)
            if await process.send_with_pings(f"leasing machine {name}", patience, limits.silence, acquire):
                await process.send(f"probing machine {name}", limits.step, ProbeMachine(task, machine))
        finally:
            self._leasing.discard(name)

    async def _lend(self, process: SessionProcess, name: str, ticket: _Ticket) -> bool:
        """Let the first waiter play, if another machine has not served them all. True if it ended clean."""
        for waiter in self._waiters:
            waiter.failed_on.discard(name)
        for waiter in self._waiting_for(name)[:1]:
            # Clean until it is used, so that a waiter which leaves at this moment costs no `settle`.
            slot = Slot(process, self._machines[waiter.task][name], clean=True, fenced=ticket.fenced)
            waiter.slot.set_result(slot)
            self._lent.add(name)
            try:
                await waiter.done.wait()
            finally:
                self._lent.discard(name)
            return slot.clean
        return True

    def _refuse(self, name: str, error: Exception) -> None:
        """A waiter gets the error once none of its machines is left to hope for."""
        for waiter in self._waiting_for(name):
            waiter.failed_on.add(name)
            if waiter.failed_on == set(self._machines[waiter.task]):
                waiter.slot.set_exception(error if isinstance(error, InputError) else EnvFault(str(error)))
