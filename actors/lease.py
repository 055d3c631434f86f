"""A Session's hold on a machine: the cluster's lock, a heartbeat, and the host's file lock."""

import time
from functools import partial

from rollmesh.actors.common import Process
from rollmesh.actors.machine_lock import Holder, LockClient, Party, State
from rollmesh.config.schema import Machine
from rollmesh.harness.host_lock import HostLock, MachineBusy
from rollmesh.utils.shutdown import in_thread


class Lease:
    """There is no unclean release here: that takes the death of this process, which the EnvProxy orders."""

    def __init__(self, machine: Machine, ticket: str, job: str, lock: LockClient) -> None:
        self._name = machine.name
        self._holder = Holder(ticket, job, Process.current(), machine.settle or 0, lock.silence)
        self._lock = lock
        # One heartbeat for both locks: if this whole cluster freezes, the host's other commands take the machine.
        self._host_lock = HostLock(machine, lock.silence, partial(lock.call, "renew", ticket, Party.SESSION))

    async def acquire(self, limit: float) -> bool:
        """Wait for the machine, and say whether it needs a probe."""
        deadline = time.monotonic() + limit
        while True:
            state: State | None = await in_thread(partial(self._lock.call, "acquire", self._holder))
            if state and state.held_by(self._holder.ticket):
                break
            if time.monotonic() > deadline:
                why = state.describe() if state else "its lock does not answer"
                raise MachineBusy(f"machine {self._name} was not free within {limit:g} s: {why}")
        marked = await self._host_lock.acquire(self._holder.ticket, limit, state.settled)
        return marked or state.settled is not None

    async def release(self) -> None:
        self._host_lock.release(clean=True)
        await in_thread(partial(self._lock.call, "release", self._holder.ticket, True))
