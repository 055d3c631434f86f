"""Gives waiting episodes, in order, whichever of their machines comes free first."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rollmesh.actors.machine_lock import LockClient
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.errors import EnvFault, Fault, InputError
from rollmesh.serve.hosts import Host, Place

log = logging.getLogger(__name__)

_LOCK_SECONDS = 30  # for the calls to a lock, on top of any wait that the config allows


@dataclass(eq=False)
class _Waiter:
    task: str
    place: asyncio.Future[Place]
    done: asyncio.Event = field(default_factory=asyncio.Event)
    failed_on: set[str] = field(default_factory=set)


class Machines:
    """Each machine has one Session process, and one place at a time in its lock's queue, so jobs take turns."""

    def __init__(
        self, start: Callable[[], Host], tasks: Mapping[str, Task], machines: Mapping[str, Sequence[Machine]]
    ) -> None:
        self._start, self._tasks = start, tasks
        self._machines = {task: {machine.name: machine for machine in own} for task, own in machines.items()}
        self._waiters: list[_Waiter] = []
        self._hosts: dict[str, Host] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._leasing: set[str] = set()

    @asynccontextmanager
    async def leased(self, task: str) -> AsyncIterator[Place]:
        waiter = _Waiter(task, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        for name in self._machines[task]:
            if name not in self._serving or self._serving[name].done():
                self._serving[name] = asyncio.create_task(self._serve(name))
        try:
            yield await waiter.place
        finally:
            self._waiters.remove(waiter)
            waiter.done.set()

    async def stop(self) -> None:
        """Once every episode has closed: leave the queues, and wait until the leases are back."""
        for name in self._leasing:
            self._serving[name].cancel()
        await asyncio.gather(*self._serving.values(), return_exceptions=True)

    def _waiting_for(self, name: str) -> list[_Waiter]:
        return [one for one in self._waiters if not one.place.done() and name in self._machines[one.task]]

    async def _serve(self, name: str) -> None:
        lock = LockClient(name)
        while waiting := self._waiting_for(name):
            if name not in self._hosts or not self._hosts[name].alive:
                self._hosts[name] = self._start()
            host, ticket, released = self._hosts[name], uuid.uuid4().hex, False
            try:
                await self._lease(host, name, waiting[0].task, ticket)
                if await self._lend(host, name):
                    await host.call(f"releasing machine {name}", _LOCK_SECONDS, "release")
                    released = True
            except (Fault, InputError) as error:
                self._refuse(name, error)
            finally:
                if not released:
                    await host.kill()
                    await asyncio.to_thread(lock.call, "release", ticket, False)

    async def _lease(self, host: Host, name: str, task: str, ticket: str) -> None:
        machine, limits = self._machines[task][name], self._tasks[task].timeouts
        self._leasing.add(name)
        try:
            for user in self._machines:
                if name in self._machines[user]:
                    await host.load(user)
            patience = 2 * limits.lease + (machine.settle or 0) + _LOCK_SECONDS  # the cluster's lock, then the host's
            if await host.call(f"leasing machine {name}", patience, "acquire", task, machine, ticket):
                await host.call(f"probing machine {name}", limits.step, "probe", task, machine)
        finally:
            self._leasing.discard(name)

    async def _lend(self, host: Host, name: str) -> bool:
        """Let the first waiter play, if another machine has not served them all. True if it ended clean."""
        for waiter in self._waiters:
            waiter.failed_on.discard(name)
        for waiter in self._waiting_for(name)[:1]:
            place = Place(host, self._machines[waiter.task][name])
            waiter.place.set_result(place)
            await waiter.done.wait()
            return place.clean
        return True

    def _refuse(self, name: str, error: Exception) -> None:
        """A waiter gets the error once none of its machines is left to hope for."""
        log.warning("%s", error)
        for waiter in self._waiting_for(name):
            waiter.failed_on.add(name)
            if waiter.failed_on == set(self._machines[waiter.task]):
                waiter.place.set_exception(error if isinstance(error, InputError) else EnvFault(str(error)))
