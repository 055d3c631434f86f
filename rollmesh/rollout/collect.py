"""Plays groups of episodes at once, and keeps faults out of their scores."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Protocol

from rollmesh.config import Task
from rollmesh.errors import EnvTimeout, Fault, RunError, SessionLost
from rollmesh.rollout.chat import Chat, Sampler
from rollmesh.rollout.crashes import Failure, is_own_doing, is_settled, scored_as_failure, with_crashes_last
from rollmesh.rollout.episode import Attempt, Session
from rollmesh.rollout.openai_chat import OpenAIChat
from rollmesh.rollout.openai_client import OpenAIClient
from rollmesh.rollout.render import Renderer
from rollmesh.types import (
    Completion,
    Entry,
    Episode,
    FailureRecord,
    Group,
    GroupEnd,
    GroupSpec,
    OpenGroup,
    Played,
    Report,
    Request,
    Transcript,
    Written,
)
from rollmesh.utils.waiting import all_or_error

log = logging.getLogger(__name__)

SCORING_PAUSE = 2.0
"""Seconds before a group is scored again, times the tries so far: a judge that is busy needs a while."""


class Sessions(Protocol):
    async def open(self, task: str, isolated: bool) -> Session:
        """Wait for a slot to play in, with a machine if the task has any. `isolated` asks for a process of its own."""


@dataclass
class _Slot:
    """One of a task's `max_concurrent`. It stays taken until its episode is `written`, so a kill costs no more."""

    written: Written = None


class _Slots(asyncio.Semaphore):
    waiting = 0

    async def acquire(self) -> Literal[True]:
        self.waiting += 1
        try:
            return await super().acquire()
        finally:
            self.waiting -= 1

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[_Slot]:
        await self.acquire()
        slot = _Slot()
        try:
            yield slot
        finally:
            if slot.written:
                slot.written.add_done_callback(lambda _: self.release())
            else:
                self.release()


class Collection:
    """`faulted` counts each task's faulty attempts as they happen."""

    def __init__(
        self,
        tasks: Mapping[str, Task],
        sessions: Sessions,
        sampler: Sampler | OpenAIClient,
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
        return await whole_groups(self.play, specs, version)

    async def play(self, groups: Sequence[OpenGroup], version: int, report: Report) -> None:
        """Play the episodes that the groups lack. Each is reported as it ends, as is each fault and each group."""
        await all_or_error([self._group(group, version, partial(report, place)) for place, group in enumerate(groups)])

    async def probe(self, request: Request, replicas: int) -> list[Completion]:
        """Each replica's completion of a request that belongs to no episode."""
        sampler = self._sampler
        assert not isinstance(sampler, OpenAIClient)

        async def ask(replica: int) -> Completion:
            for _ in range(self._retries):
                with suppress(Fault):
                    return await sampler.sample(request, affinity=-1 - replica)
            return await sampler.sample(request, affinity=-1 - replica)

        try:
            return list(await asyncio.gather(*map(ask, range(replicas))))
        except Fault as fault:
            raise RunError(f"the sampler could not be compared with the learner: {fault}") from None

    async def _group(self, group: OpenGroup, version: int, report: Callable[[Entry], Written]) -> None:
        spec, results = group.spec, dict[int, Episode | list[Failure]](group.episodes)
        lacking = [member for member in range(spec.n) if member not in results]
        new = await all_or_error([self._episode(spec, member, version, report) for member in lacking])
        results.update(zip(lacking, new, strict=True))
        played = [results[member] for member in range(spec.n)]
        finished = [result for result in played if isinstance(result, Episode)]
        episodes, dropped_by_replies = [], 0
        for result in played:
            if isinstance(result, Episode):
                episodes.append(result)
            elif failed := scored_as_failure(result, finished, self._tasks[spec.task].on_crash):
                episodes.append(failed)
            else:
                dropped_by_replies += is_own_doing(result, finished)
        if any(episode.opening.scores_groups for episode in episodes):
            episodes = await self._scored_together(spec, episodes, report)
        numbers = {id(result): member for member, result in enumerate(played)}
        members = (numbers.get(id(episode), episode) for episode in with_crashes_last(episodes))
        report(GroupEnd(tuple(members), dropped_by_replies))

    async def _scored_together(
        self, spec: GroupSpec, episodes: list[Episode], report: Callable[[Entry], Written]
    ) -> list[Episode]:
        """After a fault only the scoring is done again. If that never succeeds, the episodes are dropped."""

        def note(problem: str) -> None:
            report(FailureRecord(problem))
            self.faulted[spec.task] += 1
            log.warning("task %s, item %d: %s", spec.task, spec.item, problem)

        transcripts = [
            Transcript(episode.turns, episode.final, tuple(token for call in episode.calls for token in call.reply))
            for episode in episodes
        ]
        isolated = self._tasks[spec.task].isolated
        for tries in range(1 + self._retries):
            await asyncio.sleep(SCORING_PAUSE * tries)
            try:
                async with self._slots[spec.task].taken(), self._session(spec.task, isolated) as session:
                    finals = await session.score_group(spec.item, transcripts, spec.progress)
            except Fault as fault:
                note(str(fault))
                isolated = isolated or isinstance(fault, EnvTimeout | SessionLost)
                continue
            if unscored := finals.count(None):
                note(f"{unscored} episode(s) of a group got no score: every reward gave None")
            return [replace(episode, final=final) for episode, final in zip(episodes, finals, strict=True) if final]
        return []

    async def _episode(
        self, spec: GroupSpec, member: int, version: int, report: Callable[[Entry], Written]
    ) -> Episode | list[Failure]:
        """One episode, retried with the same seeds; or, if no attempt got through, how each failed."""
        task = self._tasks[spec.task]
        isolated = task.isolated
        failures: list[Failure] = []
        for _ in range(1 + self._retries):
            attempt = Attempt(task, self._chat(spec, member, version))
            try:
                async with self._slots[spec.task].taken() as slot, self._session(spec.task, isolated) as session:
                    episode = await attempt.play(session, spec.item, spec.max_turns, spec.progress)
                    self._note_faults(spec, attempt, report)
                    slot.written = report(Played(member, episode))  # before closing, which may be slow
                    return episode
            except Fault as fault:
                self._note_faults(spec, attempt, report, attempt.timeline.failure_record(str(fault)))
                log.warning("task %s, item %d: %s", spec.task, spec.item, fault)
                # Its traceback holds this frame, and the cycle would keep the attempts' images.
                failures.append(Failure(attempt, fault.with_traceback(None), isolated))
                if attempt.actions and is_settled(failures):
                    break
                isolated = isolated or isinstance(fault, EnvTimeout | SessionLost)
        return failures

    def _chat(self, spec: GroupSpec, member: int, version: int) -> Chat:
        if isinstance(self._sampler, OpenAIClient):
            return OpenAIChat(self._sampler, spec, member)
        return Chat(self._sampler, self._renderer, spec, member, version)

    def _note_faults(
        self, spec: GroupSpec, attempt: Attempt, report: Callable[[Entry], Written], *last: FailureRecord
    ) -> None:
        for fault in (*map(FailureRecord, attempt.chat.retried_errors), *last):
            report(fault)
            self.faulted[spec.task] += 1

    @asynccontextmanager
    async def _session(self, task: str, isolated: bool) -> AsyncIterator[Session]:
        session = await self._sessions.open(task, isolated)
        try:
            yield session
        finally:
            try:
                await session.close()
            except Fault as fault:  # the score, or the fault that came first, stands
                log.warning("task %s: %s", task, fault)


async def whole_groups(
    play: Callable[[Sequence[OpenGroup], int, Report], Awaitable[None]], specs: Sequence[GroupSpec], version: int
) -> list[Group]:
    """For a caller that needs no report of each episode."""
    groups = [OpenGroup(spec) for spec in specs]
    await play(groups, version, lambda place, entry: groups[place].add(entry))
    return [group.whole() for group in groups]
