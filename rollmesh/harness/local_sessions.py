"""Slots for episodes in this very process. Machines are taken under the lock that all commands of a host respect."""

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence

from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.host_lock import HostLock


class LocalSessions:
    """`Sessions`. There is one process, so an episode that asks for its own shares it all the same."""

    def __init__(self, tasks: Mapping[str, Task], machines: Mapping[str, Sequence[Machine]]) -> None:
        self._tasks = tasks
        self._free: dict[str, asyncio.Queue[Machine]] = {}
        for name, own in machines.items():
            for machine in own:
                self._free.setdefault(name, asyncio.Queue()).put_nowait(machine)

    async def open(self, task: str, isolated: bool) -> GuardedEnv:
        if not (free := self._free.get(task)):
            return GuardedEnv(self._tasks[task])
        machine = await free.get()
        env = _Leased(self._tasks[task], machine, lambda: free.put_nowait(machine))
        try:
            await env.acquire()
        except BaseException:
            await env.close()
            raise
        return env


class _Leased(GuardedEnv):
    def __init__(self, task: Task, machine: Machine, hand_back: Callable[[], None]) -> None:
        super().__init__(task, machine)
        self._lock, self._hand_back = HostLock(machine, task.timeouts.silence), hand_back

    async def acquire(self) -> None:
        if await self._lock.acquire(uuid.uuid4().hex, self.task.timeouts.lease):
            await self.probe()

    async def close(self) -> None:
        """After a call without an answer, the machine's next holder lets it settle and probes it."""
        try:
            await super().close()
        finally:
            self._lock.release(clean=self.answered)
            self._hand_back()
