"""One named, detached actor for each machine, so that its lock holds across jobs.

A VM checks no fencing token, so the holder is fenced instead. Unless a lease comes back clean, the lock kills the
holder's process, sees it gone and waits `settle` before the next grant. Its state lives in Ray's KV store, from which
a new lock carries on where a dead one stopped.
"""

import asyncio
import hashlib
import pickle
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollmesh.actors.common import Process, on_node, this_node

NAMESPACE = "rollmesh"
LEASE_SECONDS = 15
"""A holder that has not renewed for this long is fenced."""
IDLE_SECONDS = 30
_POLL_SECONDS = 1


@dataclass(frozen=True)
class Holder:
    ticket: str
    process: Process
    settle: float


@dataclass(frozen=True)
class State:
    """`revoked`: the holder is being fenced. `settled`: the last ticket that was, until a lease comes back clean."""

    holder: Holder | None = None
    revoked: bool = False
    settled: str | None = None


@ray.remote
class MachineLock:
    def __init__(self, machine: str) -> None:
        self._key = f"machine:{machine}"
        stored = internal_kv._internal_kv_get(self._key, namespace=NAMESPACE)
        self._state: State = pickle.loads(stored) if stored else State()
        self._queue: dict[str, float] = {}  # tickets in order of arrival, and when each last asked
        self._renewed = time.monotonic()
        self._changed = asyncio.Event()
        self._retired = False
        self._watcher = asyncio.get_running_loop().create_task(self._watch())

    async def acquire(self, holder: Holder) -> State:
        """Wait a moment for the lease. A caller that is not the holder afterwards asks again, and keeps its place."""
        if self._state.holder != holder:
            self._queue[holder.ticket] = time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    while self._retired or self._state.holder or next(iter(self._queue), None) != holder.ticket:
                        await self._changed.wait()
                    del self._queue[holder.ticket]
                    self._set(replace(self._state, holder=holder))
        return self._state

    async def renew(self, ticket: str) -> None:
        if self._holds(ticket):
            self._renewed = time.monotonic()

    async def release(self, ticket: str, clean: bool) -> None:
        """Give up the lease, or the place in the queue. `clean` says that every request was answered."""
        self._queue.pop(ticket, None)
        if self._holds(ticket):
            self._set(State() if clean else replace(self._state, revoked=True))
        self._wake()

    def _holds(self, ticket: str) -> bool:
        return self._state.holder is not None and self._state.holder.ticket == ticket and not self._state.revoked

    def _set(self, state: State) -> None:
        internal_kv._internal_kv_put(self._key, pickle.dumps(state), namespace=NAMESPACE)
        self._state, self._renewed = state, time.monotonic()
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch(self) -> None:
        while True:
            now, holder = time.monotonic(), self._state.holder
            self._queue = {ticket: at for ticket, at in self._queue.items() if now - at < 5 * _POLL_SECONDS}
            if holder and not self._state.revoked and now - self._renewed > LEASE_SECONDS:
                self._set(replace(self._state, revoked=True))
            if holder and self._state.revoked and await _killed(holder.process):  # else it stays in quarantine
                await asyncio.sleep(holder.settle)
                self._set(State(settled=holder.ticket))
            elif not holder and not self._queue and now - self._renewed > IDLE_SECONDS:
                self._retired = True
                ray.kill(ray.get_runtime_context().current_actor)
                return
            self._wake()
            await asyncio.sleep(0.1)


async def _killed(process: Process) -> bool:
    try:
        if process.node == this_node():
            return await asyncio.to_thread(process.kill)
        killing = _kill.options(**on_node(process.node)).remote(process)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(killing.future()), 30)
        finally:
            ray.cancel(killing)
    except (RayError, TimeoutError, OSError):
        await asyncio.sleep(1)
        return False


@ray.remote
def _kill(process: Process) -> bool:
    return process.kill()


class LockClient:
    """Reaches a machine's lock, and makes a new one whenever there is none. Blocking."""

    def __init__(self, machine: str) -> None:
        self._machine = machine
        self._actor: Any = None

    def call(self, method: str, *args: Any) -> Any:
        """None if the lock did not answer."""
        for _ in range(2):
            try:
                self._actor = self._actor or MachineLock.options(  # type: ignore[attr-defined]
                    name=lock_name(self._machine),
                    namespace=NAMESPACE,
                    lifetime="detached",
                    get_if_exists=True,
                    num_cpus=0,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(this_node(), soft=True),
                ).remote(self._machine)
                return ray.get(getattr(self._actor, method).remote(*args), timeout=10)
            except (RayError, ValueError):  # ValueError: the name was freed or taken in between
                self._actor = None
                time.sleep(0.05)
        return None


def lock_name(machine: str) -> str:
    return f"MachineLock-{machine}" if len(machine) < 200 else hashlib.sha256(machine.encode()).hexdigest()
