"""A Session's hold on a machine: the cluster's lock, a heartbeat, and the host's file lock."""

import asyncio
import threading
import time

from rollmesh.actors.common import Process
from rollmesh.actors.machine_lock import LEASE_SECONDS, Holder, LockClient, State
from rollmesh.config.schema import Machine
from rollmesh.envs.hostlock import HostLock
from rollmesh.errors import EnvFault


class Lease:
    """There is no unclean release here: that takes the death of this process, which the EnvProxy orders."""

    def __init__(self, machine: Machine, ticket: str, lock: LockClient) -> None:
        self._name = machine.name
        self._holder = Holder(ticket, Process.current(), machine.settle or 0)
        self._lock = lock
        self._host_lock = HostLock(machine)
        self._released = threading.Event()

    async def acquire(self, limit: float) -> bool:
        """Wait for the machine, and say whether it needs a probe."""
        deadline = time.monotonic() + limit
        while True:
            state: State | None = await asyncio.to_thread(self._lock.call, "acquire", self._holder)
            if state and state.holder == self._holder and not state.revoked:
                break
            if time.monotonic() > deadline:
                raise EnvFault(f"machine {self._name} was not free within {limit:g} s: {_why(state)}")
        # On a thread, so that an environment that blocks does not lose its lease.
        threading.Thread(target=self._beat, daemon=True).start()
        marked = await self._host_lock.acquire(self._holder.ticket, limit, state.settled)
        return marked or state.settled is not None

    async def release(self) -> None:
        self._host_lock.release(clean=True)
        self._released.set()
        await asyncio.to_thread(self._lock.call, "release", self._holder.ticket, True)

    def _beat(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 10):
            self._lock.call("renew", self._holder.ticket)


def _why(state: State | None) -> str:
    if state is None:
        return "its lock does not answer"
    if state.holder is None:
        return "others are ahead in the queue"
    process = f"pid {state.holder.process.pid} on Ray node {state.holder.process.node[:8]}"
    return f"it is in quarantine until {process} is seen dead and has settled" if state.revoked else f"{process} has it"
