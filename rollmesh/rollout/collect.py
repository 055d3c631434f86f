"""Plays groups of episodes at once, and keeps faults out of their scores."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, Protocol

from rollmesh.config import Task
from rollmesh.errors import EnvCrash, EnvTimeout, Fault, RunError, SessionLost
from rollmesh.rollout.chat import Chat, Sampler
from rollmesh.rollout.chat_server import ChatServer
from rollmesh.rollout.episode import Attempt, Session
from rollmesh.rollout.render import Renderer
from rollmesh.rollout.server_chat import ServerChat
from rollmesh.types import Completion, Episode, Group, GroupSpec, Mishap, Request

log = logging.getLogger(__name__)


class Sessions(Protocol):
    async def open(self, task: str, isolated: bool) -> Session:
        """Wait for a place to play, with a machine if the task has any. `isolated` asks for a process of its own."""


class _Slots(asyncio.Semaphore):
    waiting = 0

    async def acquire(self) -> Literal[True]:
        self.waiting += 1
        try:
            return await super().acquire()
        finally:
            self.waiting -= 1


class Collection:
    """`faulted` counts each task's faulty attempts as they happen."""

    def __init__(
        self,
        tasks: Mapping[str, Task],
        sessions: Sessions,
        sampler: Sampler | ChatServer,
        renderer: Renderer,
        retries: int,
    ) -> None:
        self._tasks = tasks
        self._sessions = sessions
        self._sampler = sampler
        self._renderer = renderer
        self._retries = retries
        self._slots = {name: _Slots(task.max_concurrent) for name, task in tasks.items()}
        self.faulted: Counter[str] = Counter()

    @property
    def waiting(self) -> int:
        """Episodes that their task's max_concurrent holds back."""
        return sum(slots.waiting for slots in self._slots.values())

    async def collect(self, specs: Sequence[GroupSpec], version: int) -> list[Group]:
        """Play every spec with weights no older than `version`."""
        faults: list[list[Mishap]] = [[] for _ in specs]
        try:
            async with asyncio.TaskGroup() as playing:
                members = [
                    [playing.create_task(self._episode(spec, member, version, seen)) for member in range(spec.n)]
                    for spec, seen in zip(specs, faults, strict=True)
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [
            Group(spec, tuple(episode for task in tasks if (episode := task.result())), tuple(seen))
            for spec, tasks, seen in zip(specs, members, faults, strict=True)
        ]

    async def probe(self, request: Request, replicas: int) -> list[Completion]:
        """Each replica's completion of a request that belongs to no episode."""
        sampler = self._sampler
        assert not isinstance(sampler, ChatServer)

        async def ask(replica: int) -> Completion:
            for _ in range(self._retries):
                with suppress(Fault):
                    return await sampler.sample(request, affinity=-1 - replica)
            return await sampler.sample(request, affinity=-1 - replica)

        try:
            return list(await asyncio.gather(*map(ask, range(replicas))))
        except Fault as fault:
            raise RunError(f"the sampler could not be compared with the learner: {fault}") from None

    async def _episode(self, spec: GroupSpec, member: int, version: int, faults: list[Mishap]) -> Episode | None:
        """One episode, retried with the same seeds. None if it had to be dropped."""
        task = self._tasks[spec.task]
        isolated = task.isolated
        crashes: set[tuple[str, ...]] = set()
        for _ in range(1 + self._retries):
            attempt = Attempt(task, self._chat(spec, member, version))
            try:
                episode = await self._play(attempt, spec, isolated)
                faults += map(Mishap, attempt.chat.setbacks)
                self.faulted[spec.task] += len(attempt.chat.setbacks)
                return episode
            except Fault as fault:
                faults += [*map(Mishap, attempt.chat.setbacks), attempt.timeline.mishap(str(fault))]
                self.faulted[spec.task] += len(attempt.chat.setbacks) + 1
                log.warning("task %s, item %d: %s", spec.task, spec.item, fault)
                # A shared process may have died of a neighbour, so only a death alone can convict the action.
                own_doing = isinstance(fault, EnvCrash) or (isinstance(fault, SessionLost) and isolated)
                if own_doing and attempt.actions:
                    if attempt.actions in crashes:
                        return attempt.as_failure(str(fault)) if task.on_crash == "fail" else None
                    crashes.add(attempt.actions)
                isolated = isolated or isinstance(fault, EnvTimeout | SessionLost)
        return None

    def _chat(self, spec: GroupSpec, member: int, version: int) -> Chat:
        if isinstance(self._sampler, ChatServer):
            return ServerChat(self._sampler, spec, member)
        return Chat(self._sampler, self._renderer, spec, member, version)

    async def _play(self, attempt: Attempt, spec: GroupSpec, isolated: bool) -> Episode:
        async with self._slots[spec.task]:
            session = await self._sessions.open(spec.task, isolated)
            try:
                return await attempt.play(session, spec.item, spec.max_turns)
            finally:
                try:
                    await session.close()
                except Fault as fault:  # the score, or the fault that came first, stands
                    log.warning("task %s: %s", spec.task, fault)
