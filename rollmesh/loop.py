"""The training loop.

    Batches --groups--> advantages --samples--> Learner --weights, version k--> the sampler behind Batches

It runs in the driver and owns the run folder, so no learner ever waits for a batch inside a collective operation.
Batches start as early as `rollout.max_staleness` allows; with 0, that is when they are needed. They go through
the episode log, so a run that goes back to a checkpoint redoes its updates, and plays nothing again.
"""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from rollmesh import algorithms
from rollmesh.algorithms.distill import teacher_metrics, with_teacher
from rollmesh.algorithms.lr_schedule import learning_rate
from rollmesh.algorithms.overlong import with_length_penalty
from rollmesh.algorithms.registry import find_estimator, needs_reference
from rollmesh.algorithms.rewards import check_metric, chosen, up_to
from rollmesh.driver import recovery
from rollmesh.driver.agreement import trial_requests
from rollmesh.driver.batches import Batches, Healing
from rollmesh.driver.callbacks import Callbacks
from rollmesh.driver.metrics import batch_metrics
from rollmesh.driver.run import Run
from rollmesh.driver.saving import Saver, restore
from rollmesh.driver.settings_digest import digest
from rollmesh.errors import Disagreement, LearnerLost, RunError
from rollmesh.models.info import ModelInfo
from rollmesh.models.weights import Chunk
from rollmesh.rollout.schedule import derive_seed
from rollmesh.store.checkpoints import PARTS, Checkpoint
from rollmesh.store.episode_log import BatchId
from rollmesh.types import BASE_VERSION, ForwardResult, Group, GroupSpec, Metrics, Request, Sample
from rollmesh.utils.shutdown import in_thread

MAX_STEPS_WITHOUT_GRADIENT = 3
PROBE_TOKENS = 16
_SKIPPED = "train/skipped_updates"


class Learner(Protocol):
    async def read(self, samples: Sequence[Sample]) -> list[ForwardResult]: ...
    async def update(self, samples: Sequence[Sample], lr: float, seed: int, critic_only: bool) -> Metrics: ...
    async def compare_with_stock(self, samples: Sequence[Sample]) -> None: ...
    async def publish(self, version: int) -> None: ...
    async def restore(self, chunk: Chunk) -> None: ...
    def state(self, part: str) -> AsyncIterator[Chunk]: ...


class Training:
    """`step` counts the updates that the learner holds. `resume` is the run's own last checkpoint; `start_from` is
    another run's.

    Given the `model`, it first compares sampler and learner with the stock model.
    """

    step: int
    _weights: str  # a name for the learner's weights, which tells them from those of another try at the same step

    def __init__(
        self, run: Run, resume: Checkpoint | None, start_from: Checkpoint | None = None, model: ModelInfo | None = None
    ) -> None:
        self._model, self._start_from = model, start_from
        self.run, self.config, self.folder = run, run.config, run.folder
        self.steps = run.schedule.steps
        self._learner: Learner | None = None
        self._callbacks, self._saver = Callbacks(self.config.run.callbacks), Saver(run)
        self._estimator = find_estimator(self.config.algorithm)
        self._reads = self.config.algorithm.has_critic or self.config.teacher.path or needs_reference(self.config)
        self._go_back_to(resume)
        recovery.rewind(run, self.step)
        self._called_back = max(self.step, self.folder.last_step)
        self._published = BASE_VERSION  # the newest version that the sampler may hold
        self._saved_at = time.monotonic()

    @property
    def finished(self) -> bool:
        return self.step >= self.steps and not self._evaluation_due()

    async def train(self, batches: Batches, learner: Learner | None) -> None:
        """Without a learner this is a dry run."""
        self._learner = learner
        recovery.prune(self.run)  # what a kill left undone
        try:
            while True:
                try:
                    return await self._take_steps(batches)
                except LearnerLost as lost:
                    await self._replace_learner(batches, lost)
        except Exception:
            await self.run.logged.abandon()
            for ending in self._saver.finish, self._save:
                with suppress(RunError, OSError):  # the first error is the one to report
                    await ending()
            raise
        finally:
            await self._saver.abandon()

    async def _take_steps(self, batches: Batches) -> None:
        await self.run.stopper.unless_asked(self._restore())
        await self.run.stopper.unless_asked(self._compare_with_stock(batches))
        await self._evaluate_and_save(batches)
        with self.run.console.progress(max(self.step, self.folder.last_step), self.steps):
            while self.step < self.steps:
                groups = await self._take_step(batches)
                await self._evaluate_and_save(batches)
                await self._call_back(batches, groups)

    async def _take_step(self, batches: Batches) -> list[Group]:
        step, started = self.step + 1, time.monotonic()
        times: Metrics = {}
        groups, samples, metrics = await self._play(batches, step, times)
        samples += self.run.experience.to_imitate(step, groups)

        self.run.logged.settle(BatchId("train", step))
        self._savable = False
        if self._learner:
            with self.folder.span("update", step, times):
                metrics |= await self._update(self._learner, samples, step)
                await self._reuse(self._learner, step, metrics)
            if not self.config.only_imitates(step + 1):  # else the sampler needs them only for an evaluation
                with self.folder.span("publish", step, times):
                    await self._publish(self._learner, step)
        await self._record(step, metrics | times, started)
        return groups

    async def _play(self, batches: Batches, step: int, times: Metrics) -> tuple[list[Group], list[Sample], Metrics]:
        """The step's groups, their samples with advantages, and their figures."""
        config = self.config
        if config.only_imitates(step):
            await self.run.stopper.unless_asked(asyncio.sleep(0))  # other steps stop while they collect
            return [], [], batch_metrics([])
        with self.folder.span("collect", step, times):
            groups, kept, refills = await self._fill(batches, step)
        samples = await self._read(algorithms.to_samples(groups, kept, self._version, self._weights), step, times)
        samples, advantages = algorithms.estimate(groups, samples, config, self._estimator)
        metrics = batch_metrics(groups) | self._supply_metrics(groups, kept, refills) | teacher_metrics(samples)
        self.folder.write_episodes("train", step, groups, advantages)
        self.run.experience.past.forget(step)
        samples = await self._with_probes(batches, with_teacher(samples, config.teacher.coef), step, times)
        return groups, samples, metrics

    async def _record(self, step: int, metrics: Metrics, started: float) -> None:
        """A step that has only been redone keeps its row."""
        await self.run.logged.seal(BatchId("train", step), self.run.experience.specs(step))
        if redone := step <= self.folder.last_step:
            self.run.console.say(f"redid the update of step {step} from the episode log")
        else:
            metrics["time/step"] = time.monotonic() - started
            self.folder.record(step, metrics)
        self.step, self._savable = step, True
        if not redone:
            self.run.restarts.note_progress()
            self.run.console.step(step, self.steps, metrics)
            self._check_gradients()

    async def _call_back(self, batches: Batches, groups: Sequence[Group]) -> None:
        """A callback that asks to stop makes this step the last, with that one's evaluation and checkpoint."""
        if self.step <= self._called_back:
            return
        self._called_back = self.step
        if name := await self._callbacks.after_step(self.step, self.folder.rows[-1], groups):
            self.run.console.say(f"callback {name} ends the run at step {self.step}")
            self.steps = self.step
            await self.run.logged.abandon()
            await self._evaluate_and_save(batches)

    async def _fill(self, batches: Batches, step: int) -> tuple[list[Group], list[bool], int]:
        """All groups that the step plays, whether each is trained on, and how many further batches that took."""
        config, specs = self.config, self.run.experience.specs
        for later in range(step, min(step + config.rollout.max_staleness, self.steps) + 1):
            self.run.logged.start(batches, BatchId("train", later), specs(later), self._version)
        groups = await self._collect(batches, step, specs(step))
        if step == config.imitation.warmup_steps + 1:
            check_metric(groups, config.filter)
        wanted, refills = Counter(group.spec.task for group in groups), 0
        kept, lacking = up_to(wanted, groups, chosen(groups, config.filter))
        while lacking and refills < config.filter.refill:
            refills += 1
            groups += await self._collect(
                batches, step, [spec for spec in specs(step, refills) if spec.task in lacking]
            )
            kept, lacking = up_to(wanted, groups, chosen(groups, config.filter))
        if lacking and refills:
            self.run.console.warn(
                f"step {step} trains on {sum(kept)} of {wanted.total()} groups: after {refills} further batch(es) "
                f"(filter.refill), too few groups of task {', '.join(lacking)} differ in {config.filter.metric}"
            )
        return groups, kept, refills

    async def _collect(self, batches: Batches, step: int, specs: Sequence[GroupSpec]) -> list[Group]:
        groups = await self.run.collect(batches, specs, self._version, self._save, batch=BatchId("train", step))
        return with_length_penalty(groups, self.config.reward)

    async def _read(self, samples: list[Sample], step: int, times: Metrics) -> list[Sample]:
        """Add the critic's values, and the reference's and the teacher's log-probs, where the run has those."""
        if not (self._learner and samples and self._reads):
            return samples
        with self.folder.span("read", step, times):
            readings = await self._learner.read(samples)
        return [replace(sample, reading=reading) for sample, reading in zip(samples, readings, strict=True)]

    async def _with_probes(self, batches: Batches, samples: list[Sample], step: int, times: Metrics) -> list[Sample]:
        """Where hardly a token of the batch is from the present weights, something else to compare the sampler by.

        The prompt is always the same, so a prefix that stayed cached across an update shows too.
        """
        fresh = sum(len(sample.sampled) for sample in samples if not sample.stale)
        if fresh >= PROBE_TOKENS or not any(sample.stale for sample in samples):
            return samples
        if self._learner and (self._published, self.run.logged.weights[self._published]) != (self.step, self._weights):
            return [replace(sample, recovered=True) for sample in samples]
        room = (self.config.model.max_context or 128) // 2
        request = Request(tuple(range(100, 100 + min(48, room))), min(PROBE_TOKENS, room), 1.0, 0, self._version)
        with self.folder.span("probe", step, times):
            replies = await self.run.stopper.unless_asked(batches.probe(request))
        return samples + [Sample(request.prompt, reply.ids, reply.logprobs, 1.0, 0.0, probe=True) for reply in replies]

    def _supply_metrics(self, groups: Sequence[Group], kept: Sequence[bool], refills: int) -> Metrics:
        config = self.config
        metrics: Metrics = {}
        if config.filter.drop_equal or config.filter.keep < 1:
            metrics["rollout/filtered"] = sum(
                len(group.episodes) for group, on in zip(groups, kept, strict=True) if not on
            )
        if config.filter.refill:
            metrics["rollout/refills"] = refills
        lags = [
            self._version - call.version for group in groups for episode in group.episodes for call in episode.calls
        ]
        if config.rollout.max_staleness and lags:
            metrics["rollout/staleness"] = statistics.fmean(lags)
        if groups[0].spec.max_turns:
            metrics["rollout/turn_limit"] = groups[0].spec.max_turns
        return metrics

    async def _reuse(self, learner: Learner, step: int, metrics: Metrics) -> None:
        """Further updates, on recent batches. The step's figures stay those of its first, but for the counts."""
        for number, samples in enumerate(self.run.experience.to_reuse(step), 1):
            samples = with_teacher(await self._read(samples, step, {}), self.config.teacher.coef)
            skipped = (await self._update(learner, samples, step, number)).get(_SKIPPED, 0)
            metrics |= {"train/reused_batches": number, _SKIPPED: metrics.get(_SKIPPED, 0) + skipped}

    async def _update(self, learner: Learner, samples: Sequence[Sample], step: int, number: int = 0) -> Metrics:
        if not samples:
            return {}
        config = self.config
        lr = learning_rate(config.optim, step, self.run.schedule.steps)
        if config.imitation.warmup_lr and config.only_imitates(step):
            lr *= config.imitation.warmup_lr / config.optim.lr
        seed = derive_seed(config.run.seed, "minibatches", step) + number
        played = step - config.imitation.warmup_steps
        critic_only = config.algorithm.has_critic and 0 < played <= config.critic.warmup_steps
        try:
            metrics = await learner.update(samples, lr, seed, critic_only)
        except Disagreement:
            self._savable = True  # it is raised before the first optimizer step
            await self.run.logged.set_aside(lambda batch: batch.step >= step)
            raise
        # An update that is redone exactly gives the same figures to the last bit, and any other hardly ever does.
        figures = [metrics.get(f"train/{name}") for name in ("loss", "grad_norm", "entropy", "lr")]
        self._weights = digest(self._weights, self.run.digests.learning, figures)
        return metrics

    async def _publish(self, learner: Learner, version: int) -> None:
        """While updates are redone, the sampler plays on with the newer weights that it has."""
        if version >= self._published:
            self._published = version
            self.run.logged.weights.setdefault(version, self._weights)
            await learner.publish(version)

    async def _evaluate_and_save(self, batches: Batches) -> None:
        run = self.config.run
        if self._evaluation_due():
            if self._learner and self._published < self.step:
                await self._publish(self._learner, self.step)
            await self.run.evaluate(batches, self.step, self._version, self._save)
        rated = run.keep_best and self.folder.is_evaluated(self.step)
        best = rated and self.folder.best_step([*self._saver.steps(), self.step]) == self.step
        late = run.save_minutes and time.monotonic() - self._saved_at >= 60 * run.save_minutes
        due = self._saver.owed or (run.save_every and self.step % run.save_every == 0)
        if best or late or due or self.step >= self.steps:
            await self._save(wait=self.step >= self.steps)
        await self._saver.finish(wait=False)
        self.run.summarise()

    def _evaluation_due(self) -> bool:
        every = self.config.eval.every
        done = self.step < self.folder.last_step or self.folder.is_evaluated(self.step)
        due = every and (self.step % every == 0 or self.step >= self.steps)
        return bool(due and (self.step or self.config.eval.at_start) and self.config.data.eval and not done)

    @property
    def _version(self) -> int:
        return self.step if self._learner else BASE_VERSION

    def _go_back_to(self, checkpoint: Checkpoint | None) -> None:
        self.step = checkpoint.step if checkpoint else 0
        self._weights = checkpoint.weights if checkpoint else ""
        self._restoring = (checkpoint, PARTS) if checkpoint else (self._start_from, ("model",))
        self._savable = False  # whether the learner is known to hold exactly the state after `step`

    async def _replace_learner(self, batches: Batches, lost: LearnerLost) -> None:
        self._savable = False
        if not isinstance(batches, Healing):
            raise lost
        await self._saver.abandon()
        if not batches.plays_on:
            await self.run.logged.abandon()
        await self.run.stopper.unless_asked(batches.replace_learner(lost))
        checkpoints, warn = self.folder.checkpoints, self.run.console.warn
        self._go_back_to(await in_thread(lambda: checkpoints.latest(warn)))
        checkpoints.tidy(self.step)
        if not recovery.can_redo(self.run, self.step, self.folder.last_step):
            raise RunError(f"{lost}, and the episode log does not reach back to step {self.step}")

    async def _restore(self) -> None:
        checkpoint, parts = self._restoring
        if self._learner:
            if checkpoint:
                await restore(self._learner, checkpoint, parts)
            await self._publish(self._learner, self.step)
        self._savable = True

    async def _compare_with_stock(self, batches: Batches) -> None:
        if self._learner and self._model:
            requests = trial_requests(self._model, self._version)
            replies = await asyncio.gather(*map(batches.probe, requests))
            samples = [
                Sample(request.prompt, reply.ids, reply.logprobs, 1.0, 0.0, images=request.images, probe=True)
                for request, by_replica in zip(requests, replies, strict=True)
                for reply in by_replica
            ]
            await self._learner.compare_with_stock(samples)
            self._model = None  # once is enough

    async def _save(self, wait: bool = True) -> None:
        if self._savable and self.step and self.step not in self._saver.steps():
            await self._saver.start(self._learner, self.step, self._weights)
            self._saved_at = time.monotonic()
        await self._saver.finish(wait)
        if wait and self._savable and self._saver.owed:
            await self._saver.start(self._learner, self.step, self._weights)
            await self._saver.finish()

    def _check_gradients(self) -> None:
        recent = [row.get(_SKIPPED) for row in self.folder.rows[-MAX_STEPS_WITHOUT_GRADIENT:]]
        if len(recent) == MAX_STEPS_WITHOUT_GRADIENT and all(recent):
            raise RunError(f"the gradient was not finite in {len(recent)} steps in a row; try a lower optim.lr")
        if recent[-1]:
            self.run.console.warn("a gradient was not finite, so its optimizer step was left out")
