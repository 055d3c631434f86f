"""Plays batches through the episode log, so that nothing which has been finished is played again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar, runtime_checkable

from rollmesh.driver.settings_digest import SettingsDigests
from rollmesh.errors import LearnerLost
from rollmesh.store.episode_log import SET_ASIDE, BatchId, EpisodeLog, Seal
from rollmesh.store.folder import RunFolder
from rollmesh.types import (
    Completion,
    Entry,
    Episode,
    Group,
    GroupEnd,
    GroupSpec,
    OpenGroup,
    Played,
    Report,
    Request,
    Written,
)

T = TypeVar("T")


class Batches(Protocol):
    async def collect(self, specs: Sequence[GroupSpec], version: int) -> list[Group]:
        """A group for each spec, played with weights no older than `version`."""

    async def probe(self, request: Request) -> list[Completion]:
        """What each of the sampler's replicas makes of a request."""


@runtime_checkable
class Reporting(Protocol):
    """`Batches` that tell of each episode as it ends. Those of others are logged once their whole batch has."""

    async def play(self, groups: Sequence[OpenGroup], version: int, report: Report) -> None:
        """Play what the groups lack. `report` adds each entry to its group."""


@runtime_checkable
class Healing(Protocol):
    """`Batches` that can replace the Learner beside them. Unless it `plays_on` meanwhile, batches are begun again."""

    plays_on: bool

    async def unless_learner_lost(self, work: Awaitable[T]) -> T:
        """Raises `LearnerLost` as soon as replacing it is worth more than waiting for the work."""

    async def replace_learner(self, lost: LearnerLost) -> None:
        """The new one holds the model as it was loaded."""


@dataclass(frozen=True)
class Started:
    """A batch that is being played, with weights no older than `version`."""

    groups: asyncio.Task[list[Group]]
    version: int


@dataclass
class _Batch:
    """`stored` are the log's entries that no spec has asked for, and `sealed` the groups that were trained on."""

    stored: dict[str, list[Entry]]
    sealed: set[str]
    groups: dict[str, OpenGroup] = field(default_factory=dict)
    started: dict[tuple[GroupSpec, ...], Started] = field(default_factory=dict)


class LoggedBatches:
    """`weights` names, for each version, the weights that the sampler was first given under it."""

    def __init__(self, digests: SettingsDigests, folder: RunFolder, on_episode: Callable[[], None]) -> None:
        self._digests, self._folder, self._on_episode = digests, folder, on_episode
        self._batches: dict[BatchId, _Batch] = {}
        self.weights: dict[int, str] = {}

    def start(self, batches: Batches, batch: BatchId, specs: Sequence[GroupSpec], version: int) -> Started:
        """Begin to play what the log lacks, unless that is under way."""
        own = self._load(batch)
        if started := own.started.get(tuple(specs)):
            return started
        groups = {}
        for key, spec in zip(self._digests.of_groups(specs), specs, strict=True):
            group = groups[key] = own.groups.setdefault(key, OpenGroup(spec))
            for entry in own.stored.pop(key, ()):
                group.add(entry)
            if group.end and not group.end.members and key not in own.sealed:  # as in an outage
                group.end = None
        episodes = (episode for group in groups.values() for episode in group.all_episodes())
        oldest = min([version, *(call.version for episode in episodes for call in episode.calls)])
        playing = asyncio.create_task(self._play(batches, batch, groups, version))
        own.started[tuple(specs)] = Started(playing, oldest)
        return own.started[tuple(specs)]

    def forget(self, batch: BatchId, specs: Sequence[GroupSpec]) -> None:
        """Their results have been taken. Starting them again plays the groups that lost every episode."""
        self._load(batch).started.pop(tuple(specs), None)

    def is_sealed(self, batch: BatchId, specs: Sequence[GroupSpec]) -> bool:
        return self._load(batch).sealed.issuperset(self._digests.of_groups(specs))

    def settle(self, batch: BatchId) -> None:
        """An update is about to use it. If that has to be made again, it gets the same groups, and needs no sampler."""
        own = self._load(batch)
        own.sealed.update(own.groups)

    async def seal(self, batch: BatchId, specs: Sequence[GroupSpec]) -> None:
        """The batch has been used, so its groups stay as they are. What it did not ask for is set aside."""
        own = self._load(batch)
        self._log.append(batch, "", Seal(self._digests.of_step(specs), list(own.groups)))
        await asyncio.wrap_future(self._log.flush())
        if count := sum(isinstance(entry, Played) for entries in own.stored.values() for entry in entries):
            self._log.copy_aside(batch, own.stored)
            self._folder.warn(
                f"{count} stored episode(s) of {batch} were played under other settings, data or code, "
                f"and are kept in {SET_ASIDE}/"
            )
        self.release(batch)

    def release(self, batch: BatchId) -> None:
        """From memory. The log has it still."""
        self._batches.pop(batch, None)

    def stands(self, batch: BatchId, specs: Sequence[GroupSpec]) -> bool:
        """Whether the log has all of a batch that was used under the present settings."""
        logged = self._log.read(batch)
        seal = logged.seal
        return bool(seal and seal.settings == self._digests.of_step(specs) and all(map(logged.has_ended, seal.groups)))

    async def abandon(self) -> None:
        """Stop playing. What has ended stays in the log."""
        playing = [started.groups for own in self._batches.values() for started in own.started.values()]
        for own in self._batches.values():
            own.started.clear()
        for task in playing:
            task.cancel()
        await asyncio.gather(*playing, return_exceptions=True)

    async def set_aside(self, doubted: Callable[[BatchId], bool]) -> None:
        await self.abandon()
        await asyncio.wrap_future(self._log.flush())
        for batch in filter(doubted, self._log.batches()):
            self._log.set_aside(batch)
            self.release(batch)

    @property
    def _log(self) -> EpisodeLog:
        return self._folder.episode_log

    def _load(self, batch: BatchId) -> _Batch:
        if batch not in self._batches:
            logged = self._log.read(batch)
            self._batches[batch] = _Batch(logged.entries, set(logged.seal.groups if logged.seal else ()))
        return self._batches[batch]

    async def _play(self, batches: Batches, batch: BatchId, groups: dict[str, OpenGroup], version: int) -> list[Group]:
        keys = [key for key, group in groups.items() if not group.end]

        def report(place: int, entry: Entry) -> Written:
            entry = self._with_weights(entry)
            groups[keys[place]].add(entry)
            written = self._log.append(batch, keys[place], entry)
            if not isinstance(entry, Played):
                return None
            self._on_episode()
            return asyncio.wrap_future(written)

        if keys:
            play = batches.play if isinstance(batches, Reporting) else partial(_play_whole, batches)
            await play([groups[key] for key in keys], version, report)
        await asyncio.wrap_future(self._log.flush())
        return [group.whole() for group in groups.values()]

    def _with_weights(self, entry: Entry) -> Entry:
        def named(episode: Episode) -> Episode:
            if episode.weights or not episode.calls:
                return episode
            return replace(episode, weights=self.weights.get(max(call.last_version for call in episode.calls), ""))

        if isinstance(entry, Played):
            return Played(entry.member, named(entry.episode))
        if isinstance(entry, GroupEnd):
            members = (member if isinstance(member, int) else named(member) for member in entry.members)
            return replace(entry, members=tuple(members))
        return entry


async def _play_whole(batches: Batches, groups: Sequence[OpenGroup], version: int, report: Report) -> None:
    for place, group in enumerate(await batches.collect([group.spec for group in groups], version)):
        for fault in group.faults:
            report(place, fault)
        report(place, GroupEnd(group.episodes, group.dropped_by_replies))
