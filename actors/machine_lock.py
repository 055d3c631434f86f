"""One named, detached actor for each machine, so that its lock holds across jobs.

A VM checks no fencing token, so the holder is fenced instead. Unless a lease comes back clean, the lock kills the
holder's process, sees it gone and waits `settle` before the next grant. Its state lives in Ray's KV store, from which
a new lock carries on where a dead one stopped. A frozen lock is killed in turn, by the first client to tire of it.

Jobs of earlier releases share these locks, and unpickle both the state and the lock's class. So this module stays where
it is, and the methods of `MachineLock` use only such global names as those releases have.
"""

import asyncio
import hashlib
import pickle
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollmesh.actors import ray_compat
from rollmesh.actors.common import Process, on_node, this_node
from rollmesh.harness.host_lock import BEATS, QUEUE_BEATS

NAMESPACE = "rollmesh"
DEAD_NODE_SECONDS = 120
"""A node that Ray has given up may only be cut off. It then ends its own processes, after 60 s without the head."""
IDLE_SECONDS = 30
START_SECONDS = 30
_TICK_SECONDS = 0.1


class Party(Enum):
    """A lease needs heartbeats from both: a healthy Session is no use while the proxy that drives it is frozen."""

    SESSION = "session"
    PROXY = "proxy"


@dataclass(frozen=True)
class Holder:
    ticket: str
    job: str
    process: Process
    settle: float
    silence: float

    def describe(self) -> str:
        return f"the run in {self.job} (pid {self.process.pid} on Ray node {self.process.node[:8]})"


@dataclass(frozen=True)
class State:
    """`revoked`: the holder is being fenced. `settled`: the last ticket that was, until a lease comes back clean."""

    holder: Holder | None = None
    revoked: bool = False
    settled: str | None = None

    def held_by(self, ticket: str) -> bool:
        return self.holder is not None and self.holder.ticket == ticket and not self.revoked

    def describe(self) -> str:
        if self.holder is None:
            return "nobody holds it"
        if self.revoked:
            return f"it is in quarantine until {self.holder.describe()} is seen dead and {self.holder.settle:g} s pass"
        return f"{self.holder.describe()} holds it"


@dataclass(frozen=True)
class View:
    """`silent` is the time since the holder's quieter party was heard."""

    state: State
    queue: tuple[Holder, ...]
    silent: float


@ray.remote
class MachineLock:
    def __init__(self, machine: str) -> None:
        own = ray.get_runtime_context().current_actor
        _store(_process_key(own), Process.current())
        # From here on a client frees the name only by killing this process. One may have given up on it before.
        if ray.get_actor(lock_name(machine), NAMESPACE) != own:
            raise RuntimeError("this lock was replaced while it started")
        self._machine = machine
        self._state = stored_state(machine)
        self._clock = 0.0  # it counts ticks, so that nobody is blamed for the time that this process was frozen
        self._heard = dict.fromkeys(Party, self._clock)
        self._queue: dict[str, tuple[Holder, float]] = {}  # by ticket in order of arrival, with when each last asked
        self._changed = asyncio.Event()
        self._retired = False
        self._running = asyncio.get_running_loop().create_task(self._run())

    async def acquire(self, holder: Holder) -> State:
        """Wait a moment for the lease. A caller that is not the holder afterwards asks again, and keeps its place."""
        if not self._state.held_by(holder.ticket):
            self._queue[holder.ticket] = holder, self._clock
            with suppress(TimeoutError):
                async with asyncio.timeout(holder.silence / BEATS):
                    while self._retired or self._state.holder or next(iter(self._queue), None) != holder.ticket:
                        await self._changed.wait()
                    del self._queue[holder.ticket]
                    self._set(replace(self._state, holder=holder))
        return self._state

    async def renew(self, ticket: str, party: Party) -> None:
        if self._state.held_by(ticket):
            self._heard[party] = self._clock

    async def release(self, ticket: str, clean: bool) -> None:
        """Give up the lease, or the place in the queue. `clean` says that every request was answered."""
        self._queue.pop(ticket, None)
        if self._state.held_by(ticket):
            self._set(State() if clean else replace(self._state, revoked=True))
        self._wake()

    async def view(self) -> View:
        return View(self._state, tuple(holder for holder, _ in self._queue.values()), self._silent)

    @property
    def _silent(self) -> float:
        return self._clock - min(self._heard.values())

    def _set(self, state: State) -> None:
        _store(_state_key(self._machine), state)
        self._state, self._heard = state, dict.fromkeys(Party, self._clock)
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _run(self) -> None:
        """Until it has been idle for a while. After an error it ends too, and a new lock does better."""
        duties = [asyncio.create_task(duty) for duty in (self._watch(), self._fence())]
        await asyncio.wait(duties, return_when=asyncio.FIRST_COMPLETED)
        self._retired = True
        for duty in duties:
            duty.cancel()
        own = ray.get_runtime_context().current_actor
        _store(_process_key(own), None)
        ray.kill(own)

    async def _watch(self) -> None:
        while self._state.holder or self._queue or self._silent < IDLE_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            self._clock += _TICK_SECONDS
            for waiter, asked in list(self._queue.values()):
                if self._clock - asked > waiter.silence * QUEUE_BEATS / BEATS:
                    del self._queue[waiter.ticket]
            if self._state.holder and not self._state.revoked and self._silent > self._state.holder.silence:
                self._set(replace(self._state, revoked=True))
            self._wake()

    async def _fence(self) -> None:
        while True:
            if not (self._state.revoked and (holder := self._state.holder)):
                await self._changed.wait()
            elif await asyncio.to_thread(_killed, holder.process):
                await asyncio.sleep(holder.settle)
                self._set(State(settled=holder.ticket))
            else:  # it stays in quarantine
                await asyncio.sleep(1)


class LockClient:
    """Reaches a machine's lock, and makes a new one whenever there is none. Blocking, and safe to share."""

    def __init__(self, machine: str, silence: float) -> None:
        self.silence = silence
        self.limit = 2 * (silence + START_SECONDS)
        """The longest that a call takes."""
        self._machine = machine
        self._actor: Any = None

    def call(self, method: str, *args: Any) -> Any:
        """None if no lock answered."""
        deadline = time.monotonic() + self.limit / 2
        while time.monotonic() < deadline:
            try:
                actor = self._actor = self._actor or MachineLock.options(  # type: ignore[attr-defined]
                    name=lock_name(self._machine),
                    namespace=NAMESPACE,
                    lifetime="detached",
                    get_if_exists=True,
                    num_cpus=0,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(this_node(), soft=True),
                ).remote(self._machine)
                return self._answer(actor, getattr(actor, method).remote(*args))
            except (RayError, ValueError):  # ValueError: the name was freed or taken in between
                self._actor = None
                time.sleep(0.05)
        return None

    def _answer(self, actor: Any, call: Any) -> Any:
        """Waits in short spells, which count for little if it is this process that freezes."""
        spell, starting, silent = 2 * self.silence / BEATS, 0.0, 0.0
        while True:
            try:
                return ray.get(call, timeout=spell)
            except GetTimeoutError:
                if process := _load(_process_key(actor)):
                    silent += spell
                    if silent + spell / 2 > self.silence:
                        _killed(process)  # not ray.kill, which frees the name while the old lock could still thaw
                        raise
                elif (starting := starting + spell) > START_SECONDS:
                    ray.kill(actor)
                    raise


@cache
def lock_client(machine: str, silence: float) -> LockClient:
    """One for the process, since finding the lock anew would slow every hand-over."""
    return LockClient(machine, silence)


def lock_name(machine: str) -> str:
    return f"MachineLock-{machine}" if len(machine) < 200 else hashlib.sha256(machine.encode()).hexdigest()


def stored_state(machine: str) -> State:
    return _load(_state_key(machine)) or State()


def _state_key(machine: str) -> str:
    return f"machine:{machine}"


def _process_key(lock: Any) -> str:
    return f"lock:{ray_compat.actor_id(lock)}"


def _store(key: str, value: Any) -> None:
    """None removes the key."""
    if value is None:
        ray_compat.kv_delete(key, NAMESPACE)
    else:
        ray_compat.kv_put(key, pickle.dumps(value), NAMESPACE)


def _load(key: str) -> Any:
    stored = ray_compat.kv_get(key, NAMESPACE)
    return stored and pickle.loads(stored)


def _killed(process: Process) -> bool:
    if process.node == this_node():
        return process.kill()
    if not any(node["Alive"] and node["NodeID"] == process.node for node in ray_compat.nodes()):
        time.sleep(DEAD_NODE_SECONDS)
        return True
    killing = _kill.options(**on_node(process.node)).remote(process)
    try:
        return ray.get(killing, timeout=START_SECONDS)
    except RayError:
        ray.cancel(killing)
        return False


@ray.remote
def _kill(process: Process) -> bool:
    return process.kill()
