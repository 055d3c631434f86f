"""What is played when. All of it is a pure function of the run's seed and the step, so resuming needs no cursor."""

import hashlib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from rollmesh.config.schema import (
    DataConfig,
    EvalConfig,
    EvalEntry,
    ImitationConfig,
    RolloutConfig,
    RunConfig,
    Task,
    TrainEntry,
)
from rollmesh.errors import InputError
from rollmesh.rollout.split import Lineage, Splits, shuffled
from rollmesh.types import FIRST_EVAL_SEED, GroupSpec, Progress, Sample


class ScheduleSettings(Protocol):
    """The slice of the config that a schedule may read."""

    @property
    def tasks(self) -> Mapping[str, Task]: ...
    @property
    def data(self) -> DataConfig: ...
    @property
    def rollout(self) -> RolloutConfig: ...
    @property
    def eval(self) -> EvalConfig: ...
    @property
    def run(self) -> RunConfig: ...
    @property
    def imitation(self) -> ImitationConfig: ...
    def only_imitates(self, step: int) -> bool: ...
    def max_tokens(self, entry: EvalEntry) -> int: ...
    def temperature(self, entry: TrainEntry) -> float: ...


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process and Python version."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class Schedule:
    """`keys` tell a data set's rows apart, which their numbers do by default. `splits` is what a run stores."""

    def __init__(
        self,
        config: ScheduleSettings,
        sizes: Mapping[str, int | None],
        keys: Mapping[str, np.ndarray] | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        self._config, self.sizes = config, sizes
        self._left_out: dict[str, list[int]] = {}
        self.keys = keys or {name: np.arange(size) for name, size in sizes.items() if size is not None}
        trained = [entry.task for entry in config.data.train]
        self.splits = Splits(config.tasks, self.keys, trained, lineage or Lineage())
        self._rows = dict(self.splits.sides)
        self._demos: Sequence[Sequence[Sample]] = ()
        self.demos_digest = ""

    def check(self, training: bool) -> None:
        """Refuse a split that leaves either side nothing."""
        plays = training and self._plays
        for entry in self._config.data.train if plays else ():
            if entry.task in self._rows and not len(self._rows[entry.task][0]):
                raise InputError(f"tasks.{entry.task}.holdout leaves no row to train on")
        if plays and self._config.run.epochs and not any(entry.task in self._rows for entry in self._config.data.train):
            raise InputError("run.epochs: no training task is a data set with rows to count; give run.steps")
        for other in self._config.data.eval if self._config.eval.every or not training else ():
            rows, side = self.evaluation_rows(other.task), self._config.eval.rows
            if side != "held_out" and not rows and (side, rows) != ("train", None):
                why = "is no data set" if rows is None else "has no such row"
                raise InputError(f"eval.rows={side}: task {other.task} {why}")
            if rows is not None and not rows:
                raise InputError(
                    f"task {other.task} has no held-out row to evaluate on: it needs two rows or more, a holdout "
                    "above 0, and rows that were never trained on. To train without evaluation, set eval.every=0"
                )

    def training_rows(self, task: str) -> Sequence[int]:
        return self._rows[task][0].tolist()

    def trainable(self, task: str, items: Sequence[int]) -> list[int]:
        """Those of the items that are training rows now, or training seeds."""
        if task not in self._rows:
            return [item for item in items if item < FIRST_EVAL_SEED]
        return list(itertools.compress(items, np.isin(items, self._rows[task][0])))

    def evaluation_rows(self, task: str) -> Sequence[int] | None:
        """Those of `eval.rows`, of which an evaluation takes the first. None if the task is no data set."""
        if task not in self._rows:
            return None
        trained, held_out = self._rows[task]
        everything = shuffled(self.sizes[task], 0)
        everything = everything[~np.isin(everything, self._left_out.get(task, []))]
        return {"held_out": held_out, "train": trained, "all": everything}[self._config.eval.rows].tolist()

    def select(self, task: str, rows: Collection[int]) -> None:
        """Train on these alone. No held-out row is among them, whatever they say."""
        trained, held_out = self._rows[task]
        self._rows[task] = trained[np.isin(trained, list(rows))], held_out

    def leave_out(self, task: str, rows: Collection[int]) -> None:
        """Neither train nor evaluate on these. The others stay on their side of the split."""
        trained, held_out = (side[~np.isin(side, list(rows))] for side in self._rows[task])
        self._left_out[task] = list(rows)
        self._rows[task] = trained, held_out

    def imitate(self, demos: Sequence[Sequence[Sample]], digest: str) -> None:
        """`demos` gives the calls of each demonstration, and `digest` stands for them all."""
        self._demos, self.demos_digest = demos, digest

    @property
    def steps(self) -> int:
        """The run's length. An epoch lasts until every data set has been gone through; in SFT, the demonstrations."""
        config, epochs = self._config, self._config.run.epochs
        if not self._plays:
            lengths = [math.ceil(epochs * len(self._demos) / self._demos_a_step)] if epochs else []
        else:
            lengths = [
                config.imitation.warmup_steps + math.ceil(epochs * len(self._rows[entry.task][0]) / self._groups(entry))
                for entry in config.data.train
                if epochs and entry.task in self._rows
            ]
        return min(filter(None, [config.run.steps, max(lengths, default=None)]))

    def demonstrations(self, step: int) -> list[Sequence[Sample]]:
        count, seed = self._demos_a_step, self._config.run.seed
        places = range((step - 1) * count, step * count)
        return [self._demos[_in_epochs(len(self._demos), place, seed, "demos")] for place in places]

    def turn_limit(self, step: int) -> int | None:
        limits, every = self._config.rollout.turn_limits, self._config.rollout.turn_limit_every
        return limits[min(self._batches_before(step) // every, len(limits) - 1)] if limits else None

    def training(self, step: int, refill: int = 0) -> list[GroupSpec]:
        """The groups of a step, counted from 1; or those of its first, second, ... further batch.

        Each `refill` goes through the items in an order of its own, so no step's items depend on what another played.
        """
        specs = []
        for entry in () if self._config.only_imitates(step) else self._config.data.train:
            first = self._batches_before(step) * self._groups(entry)
            specs += [self._group(entry, first + index, refill) for index in range(self._groups(entry))]
        progress = Progress(step, self.steps)
        return [replace(spec, max_turns=self.turn_limit(step), progress=progress) for spec in specs]

    def upcoming(self, task: str, step: int, times: int) -> list[int]:
        """The items that a step would play, if every step had so many times its groups."""
        entry = next(entry for entry in self._config.data.train if entry.task == task)
        count = times * self._groups(entry)
        return [self._group(entry, self._batches_before(step) * count + index).item for index in range(count)]

    def evaluation(self) -> list[GroupSpec]:
        """The same items and seeds at every step, whatever the run's seed."""
        specs = []
        settings = self._config.eval
        for entry in self._config.data.eval:
            rows, count = self.evaluation_rows(entry.task), entry.groups or settings.episodes
            first = 0 if settings.rows == "train" else FIRST_EVAL_SEED
            items = range(first, first + count) if rows is None else rows[:count]
            temperature = settings.temperature if entry.temperature is None else entry.temperature
            sampling = entry.n or settings.n, self._config.max_tokens(entry), temperature
            specs += [GroupSpec(entry.task, item, derive_seed("eval", item), *sampling) for item in items]
        # The last limit from the start, or evaluations at different steps could not be compared.
        limits = self._config.rollout.turn_limits
        return [replace(spec, max_turns=limits[-1] if limits else None) for spec in specs]

    def canary(self, task: str, attempt: int) -> GroupSpec:
        """An episode that is only played to see whether the task works at all, on another item each time."""
        all_held_out = task in self._rows and not len(self._rows[task][0])
        entries = [entry for entry in self._config.data.train if entry.task == task and not all_held_out]
        specs = [self._group(entry, attempt) for entry in entries]
        specs = specs or [spec for spec in self.evaluation() if spec.task == task]
        spec = specs[attempt % len(specs)]
        return GroupSpec(task, spec.item, spec.seed, 1, spec.max_tokens, spec.temperature)

    @property
    def _plays(self) -> bool:
        return not self._config.only_imitates(self._config.imitation.warmup_steps + 1)

    @property
    def _demos_a_step(self) -> int:
        return min(self._config.imitation.batch, len(self._demos))

    def _batches_before(self, step: int) -> int:
        return max(step - 1 - self._config.imitation.warmup_steps, 0)

    def _groups(self, entry: TrainEntry) -> int:
        return entry.groups or self._config.rollout.groups

    def _group(self, entry: TrainEntry, position: int, refill: int = 0) -> GroupSpec:
        config = self._config
        stream: tuple[int | str, ...] = config.run.seed, entry.task
        if refill:
            stream += "refill", refill
        if entry.task in self._rows:
            rows = self._rows[entry.task][0]
            item = int(rows[_in_epochs(len(rows), position, *stream)])
        else:
            item = derive_seed(*stream, "item", position) % FIRST_EVAL_SEED
        seed = derive_seed(*stream, "sampling", position)
        n = entry.n or config.rollout.n
        return GroupSpec(entry.task, item, seed, n, config.max_tokens(entry), config.temperature(entry))


def _in_epochs(size: int, position: int, *stream: int | str) -> int:
    """The number at this position, where each epoch goes through all of them in an order of its own."""
    epoch, offset = divmod(position, size)
    return int(shuffled(size, derive_seed(*stream, "epoch", epoch))[offset])
