"""What training and evaluation share: getting episodes through an outage, evaluating, and keeping the summary."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from rollmesh.config import Config
from rollmesh.driver import diagnoses
from rollmesh.driver.batches import Batches as Batches
from rollmesh.driver.batches import Healing, LoggedBatches
from rollmesh.driver.batches import Started as Started
from rollmesh.driver.experience import Experience
from rollmesh.driver.metrics import eval_metrics
from rollmesh.driver.restarts import Restarts
from rollmesh.driver.settings_digest import SettingsDigests
from rollmesh.driver.totals import RunningTotals
from rollmesh.errors import Disagreement, InputError, Interrupted, LearnerLost, Outage, RunError
from rollmesh.rollout.schedule import Schedule
from rollmesh.store.episode_log import BatchId
from rollmesh.store.folder import RunFolder
from rollmesh.store.past import PastBatches
from rollmesh.types import Group, GroupSpec, Progress, Stop
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import Stopper

T = TypeVar("T")
Hook = Callable[[], Awaitable[None]]


@dataclass
class Run:
    config: Config
    schedule: Schedule
    folder: RunFolder
    console: Console
    training: bool = True
    stopper: Stopper = field(default_factory=Stopper)
    _up_since: float | None = field(default=None, init=False)
    _unrecorded: list[Group] = field(default_factory=list, init=False)
    _diagnosed: set[str] = field(default_factory=set, init=False)

    @cached_property
    def restarts(self) -> Restarts:
        return Restarts(self.config.faults.restarts, self.console, self.stopper)

    @cached_property
    def digests(self) -> SettingsDigests:
        return SettingsDigests(self.config, self.schedule)

    @cached_property
    def experience(self) -> Experience:
        return Experience(self.config, self.schedule, PastBatches(self.folder.path, self.console.warn))

    @cached_property
    def logged(self) -> LoggedBatches:
        return LoggedBatches(self.digests, self.folder, self.restarts.note_progress)

    @cached_property
    def _totals(self) -> RunningTotals:
        return RunningTotals(self.training)

    async def collect(
        self,
        batches: Batches,
        specs: Sequence[GroupSpec],
        version: int,
        on_outage: Hook | None = None,
        started: Started | None = None,
        batch: BatchId | None = None,
    ) -> list[Group]:
        """Play the specs, unless they were `started` ahead. `version` is the newest that has been published.

        Those of a `batch` go through the episode log. A task that loses every episode is in an outage, which is waited
        out or ends the run.
        """
        groups, oldest = await self._played(batches, specs, version, batch, started)
        if batch and self.logged.is_sealed(batch, specs):
            return groups
        self._unrecorded, allowed = groups, range(oldest, version + 1)
        for task in dict.fromkeys(spec.task for spec in specs):
            places = [index for index, spec in enumerate(specs) if spec.task == task]
            if not any(groups[index].episodes for index in places):
                cause = groups[places[-1]].faults[-1]
                self.console.warn(
                    f"every episode of task {task} was lost: {cause}. "
                    f"Waiting up to {self.config.faults.patience:g} s (faults.patience) for it to recover"
                )
                if on_outage:
                    await on_outage()
                await self._await_batches(batches, self._await_recovery(batches, task, version, cause))
                # If they fail again although the task works, it is these items that are broken: they stay dropped.
                again, _ = await self._played(batches, [specs[index] for index in places], version, batch)
                for index, group in zip(places, again, strict=True):
                    groups[index] = group if batch else replace(group, faults=groups[index].faults + group.faults)
            try:
                self._check([groups[index] for index in places], allowed)
            except Disagreement:
                await self.logged.set_aside(lambda other: other == batch)
                raise
        if faults := [fault for group in groups for fault in group.faults]:
            self.console.warn(f"{len(faults)} faulty attempt(s), none of them scored. The last: {faults[-1]}")
        late = sum(episode.stop is Stop.TIME_LIMIT for group in groups for episode in group.episodes)
        if self.config.engine.deterministic and (lost := late + sum(group.dropped for group in groups)):
            self.console.warn(
                f"{lost} episode(s) were dropped or ran out of time, so another run may not repeat this one, "
                "engine.deterministic or not. Raise faults.retries, or the task's timeouts"
            )
        self._unrecorded = []
        return groups

    async def evaluate(self, batches: Batches, step: int, version: int, on_outage: Hook | None = None) -> list[Group]:
        progress = Progress(step, self.schedule.steps if self.training else step, evaluating=True)
        specs = [replace(spec, progress=progress) for spec in self.schedule.evaluation()]
        batch = BatchId("eval", step)
        with self.folder.span("evaluate", step):
            groups = await self.collect(batches, specs, version, on_outage, batch=batch)
        metrics = eval_metrics(groups)
        self.folder.write_episodes("eval", step, groups, None)
        await self.logged.seal(batch, specs)
        self.folder.record(step, metrics)
        for entry in self.config.data.eval:
            self.console.evaluation(step, entry.task, metrics)
        return groups

    def came_up(self) -> None:
        """All of its parts hold their resources, which a sweep waits for before it counts what is free."""
        self._up_since = time.time()
        self.summarise()

    def summarise(self, status: str | None = None, error: BaseException | None = None) -> None:
        totals = self._totals.of(self.folder.rows)
        summary = totals.figures()
        summary["faults"] += sum(len(group.faults) for group in self._unrecorded)
        summary["dropped"] += sum(group.dropped for group in self._unrecorded)
        summary["restarts"] = self.restarts.total
        summary["time"] = totals.time.shares()
        summary["diagnoses"] = [
            {**diagnosis._asdict(), "remedy": diagnosis.remedy} for diagnosis in self._diagnose(error)
        ]
        status = status or ("stopped" if self.stopper.asked else "running")
        self.folder.write_summary({"status": status, "up_since": self._up_since, **summary})
        if status == "finished" and summary["time"]:
            shares = summary["time"] | {"other": max(1 - sum(summary["time"].values()), 0)}
            self.console.say("time: " + ", ".join(f"{share:.0%} {name}" for name, share in shares.items()))

    @contextmanager
    def summarised(self) -> Iterator[None]:
        """Leave a summary that says how the enclosed work ended."""
        self.folder.remove_traceback()
        self.summarise()
        try:
            yield
        except Interrupted:
            self.summarise("stopped")
            raise
        except Exception as error:
            try:
                if error.__cause__ or not isinstance(error, InputError | RunError):
                    self.folder.write_traceback(error)
                self.summarise("failed", error)
            except OSError:  # as on a full disk; the first error says more
                self.console.warn("summary.json could not be updated")
            raise
        self.summarise("finished")

    async def _played(
        self,
        batches: Batches,
        specs: Sequence[GroupSpec],
        version: int,
        batch: BatchId | None,
        started: Started | None = None,
    ) -> tuple[list[Group], int]:
        """The groups, and the oldest version that they may have."""
        if batch:
            started = self.logged.start(batches, batch, specs, version)
        started = started or Started(asyncio.create_task(batches.collect(specs, version)), version)
        try:
            groups = await self._await_batches(batches, asyncio.shield(started.groups))
        except BaseException as error:
            if not (batch and isinstance(error, LearnerLost)):  # else it is played on while the Learner is replaced
                started.groups.cancel()
            raise
        if batch:
            self.logged.forget(batch, specs)
        return groups, started.version

    async def _await_batches(self, batches: Batches, work: Awaitable[T]) -> T:
        """Until a stop, or the Learner's loss: episodes may be waiting for weights that were lost with its workers."""
        if isinstance(batches, Healing):
            work = batches.unless_learner_lost(work)
        return await self.stopper.unless_asked(work)

    def _diagnose(self, error: BaseException | None) -> list[diagnoses.Diagnosis]:
        """The console gets each as it appears. The command prints an error itself, so that gets its remedy alone."""
        found = diagnoses.of_steps(self.folder.rows, self.config, self.schedule.steps) if self.training else []
        for diagnosis in found:
            if diagnosis.name not in self._diagnosed:
                self.console.warn(f"{diagnosis.message} ({diagnosis.name}). {diagnosis.remedy}")
        self._diagnosed = {diagnosis.name for diagnosis in found}
        if error is None:
            return found
        cause = diagnoses.of_error(error)
        if cause.name != "error":
            self.console.warn(f"the run has failed ({cause.name}). {cause.remedy}")
        return [cause, *found]

    async def _await_recovery(self, batches: Batches, task: str, version: int, cause: str) -> None:
        deadline = time.monotonic() + self.config.faults.patience
        for attempt in itertools.count(1):
            left = deadline - time.monotonic()
            if left <= 0:
                raise Outage(f"task {task} did not recover within {self.config.faults.patience:g} s: {cause}")
            await asyncio.sleep(min(left / 2, 30, 0.1 * 2 ** min(attempt, 10)) if left > 0.2 else left)
            (canary,) = await batches.collect([self.schedule.canary(task, attempt)], version)
            if canary.episodes:
                self.console.say(f"task {task} is back")
                return
            cause = canary.faults[-1]

    def _check(self, groups: Sequence[Group], allowed: range) -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        calls = (call for episode in episodes for call in episode.calls)
        versions = {version for call in calls for version in (call.version, call.last_version)}
        if wrong := versions - set(allowed):
            wanted = f"{allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else allowed[0]
            raise Disagreement(f"the sampler used weights of version {min(wrong)} in place of {wanted}")
        if episodes and not versions:
            task = groups[0].spec.task
            too_long = f"the first prompt of task {task} fills the model's whole context"
            # Part-way through a run, a few long items are no reason to stop.
            if not any(row["step"] for row in self.folder.rows) or not self.training:
                raise InputError(f"{too_long}, in every episode; shorten it or raise model.max_context")
            self.console.warn(f"{too_long}, in every episode of this batch")
