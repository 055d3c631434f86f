"""The training loop.

    Batches --groups--> advantages --samples--> Learner --weights, version k--> the sampler behind Batches

It runs in the driver and owns the run folder, so no learner ever waits for a batch inside a collective operation.
"""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Protocol

from rollmesh import algorithms
from rollmesh.errors import Disagreement, RunError
from rollmesh.learner.optim import learning_rate
from rollmesh.metrics import batch_metrics
from rollmesh.rollout.schedule import derive_seed
from rollmesh.run import Batches, Run
from rollmesh.store.checkpoints import PARTS, Checkpoint
from rollmesh.types import BASE_VERSION, Metrics, Sample
from rollmesh.weights import Chunk

MAX_STEPS_WITHOUT_GRADIENT = 3


class Learner(Protocol):
    async def update(self, samples: Sequence[Sample], lr: float, seed: int) -> Metrics: ...
    async def publish(self, version: int) -> None: ...
    async def restore(self, chunk: Chunk) -> None: ...
    def state(self, part: str) -> AsyncIterator[Chunk]: ...


class Training:
    """`step` counts finished steps. `resume` is the run's own last checkpoint; `start_from` is another run's."""

    def __init__(self, run: Run, resume: Checkpoint | None, start_from: Checkpoint | None = None) -> None:
        self.run, self.config, self.folder = run, run.config, run.folder
        self.step = resume.step if resume else 0
        self._restoring = (resume, PARTS) if resume else (start_from, ("model",))
        self._learner: Learner | None = None
        self._savable = False  # whether the learner is known to hold exactly the state after `step`
        self.folder.rewind(self.step)

    @property
    def finished(self) -> bool:
        return self.step >= self.config.run.steps and not self._evaluation_due()

    async def train(self, batches: Batches, learner: Learner | None) -> None:
        """Without a learner this is a dry run."""
        self._learner = learner
        self._prune()  # what a kill left undone
        await self.run.stopper.unless_asked(self._restore())
        try:
            await self._evaluate_and_save(batches)
            with self.run.console.progress(self.step, self.config.run.steps):
                while self.step < self.config.run.steps:
                    await self._take_step(batches)
                    await self._evaluate_and_save(batches)
        except Exception:
            with suppress(RunError, OSError):  # the first error is the one to report
                await self._save()
            raise

    async def _take_step(self, batches: Batches) -> None:
        config, step, started = self.config, self.step + 1, time.monotonic()
        with self.folder.span("collect", step):
            groups = await self.run.collect(batches, self.run.schedule.training(step), self._version, self._save)
        advantages = algorithms.estimate(groups, config.algorithm)
        metrics = batch_metrics(groups)
        self.folder.write_episodes("train", step, groups, advantages)

        self._savable = False
        if self._learner:
            with self.folder.span("update", step):
                metrics |= await self._update(self._learner, algorithms.to_samples(groups, advantages), step)
            with self.folder.span("publish", step):
                await self._learner.publish(step)
        metrics["time/step"] = time.monotonic() - started
        self.folder.record(step, metrics)
        self.step, self._savable = step, True

        self.run.console.step(step, config.run.steps, metrics)
        self._check_gradients()

    async def _update(self, learner: Learner, samples: Sequence[Sample], step: int) -> Metrics:
        if not samples:
            return {}
        lr = learning_rate(self.config.optim, step, self.config.run.steps)
        try:
            return await learner.update(samples, lr, derive_seed(self.config.run.seed, "minibatches", step))
        except Disagreement:
            self._savable = True  # it is raised before the first optimizer step
            raise

    async def _evaluate_and_save(self, batches: Batches) -> None:
        run = self.config.run
        if self._evaluation_due():
            await self.run.evaluate(batches, self.step, self._version, self._save)
        best = run.keep_best and self.folder.best_step([*self.folder.checkpoints.steps(), self.step]) == self.step
        if best or self.step >= run.steps or (run.save_every and self.step % run.save_every == 0):
            await self._save()
        self.run.summarise()

    def _evaluation_due(self) -> bool:
        every, rows = self.config.eval.every, self.folder.rows
        done = rows and rows[-1]["step"] == self.step and any(key.startswith("eval/") for key in rows[-1])
        due = every and (self.step % every == 0 or self.step >= self.config.run.steps)
        return bool(due and self.config.data.eval and not done)

    @property
    def _version(self) -> int:
        return self.step if self._learner else BASE_VERSION

    async def _restore(self) -> None:
        checkpoint, parts = self._restoring
        if self._learner:
            for chunk in (chunk for part in parts for chunk in checkpoint.chunks(part)) if checkpoint else ():
                await self._learner.restore(chunk)
            await self._learner.publish(self.step)
        self._savable = True

    async def _save(self) -> None:
        checkpoints = self.folder.checkpoints
        if self._savable and self.step and self.step not in checkpoints.steps():
            with self.folder.span("save", self.step):
                await checkpoints.save(self.step, self.config.model.path if self._learner else None, self._state)
            self._prune()
            self.run.console.say(f"saved {checkpoints.path(self.step)}")

    async def _state(self, part: str) -> AsyncIterator[Chunk]:
        if self._learner:
            async for chunk in self._learner.state(part):
                yield chunk

    def _prune(self) -> None:
        run, checkpoints = self.config.run, self.folder.checkpoints
        checkpoints.prune(run.keep, [self.folder.best_step(checkpoints.steps())] if run.keep_best else [])

    def _check_gradients(self) -> None:
        recent = [row.get("train/skipped_updates") for row in self.folder.rows[-MAX_STEPS_WITHOUT_GRADIENT:]]
        if len(recent) == MAX_STEPS_WITHOUT_GRADIENT and all(recent):
            raise RunError(f"the gradient was not finite in {len(recent)} steps in a row; try a lower optim.lr")
        if recent[-1]:
            self.run.console.warn("a gradient was not finite, so its optimizer step was left out")
