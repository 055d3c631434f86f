"""What a step takes from earlier ones: its items, successes to imitate, and batches to train on again.

Each is a pure function of the seed, the step and the stored episodes, so resuming changes nothing.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from rollmesh.algorithms.imitation import demonstration_weight, imitated
from rollmesh.algorithms.replay import choose_successes
from rollmesh.algorithms.selection import choose_items
from rollmesh.config import Config
from rollmesh.rollout.schedule import Schedule, derive_seed
from rollmesh.store.past import PastBatches
from rollmesh.types import Group, GroupSpec, Sample


class Experience:
    def __init__(self, config: Config, schedule: Schedule, past: PastBatches) -> None:
        self._config, self._schedule, self.past = config, schedule, past

    def specs(self, step: int, refill: int = 0) -> list[GroupSpec]:
        """The schedule's, with the items that selection prefers."""
        specs = self._schedule.training(step, refill)
        if refill or not self._config.selection.candidates:
            return specs
        by_task = itertools.groupby(specs, lambda spec: spec.task)
        return [spec for task, own in by_task for spec in self._selected(task, step, list(own))]

    def to_imitate(self, step: int, groups: Sequence[Group]) -> list[Sample]:
        """Demonstrations, and successes in place of those that these groups lack."""
        config, episodes = self._config, list[tuple[Sequence[Sample], float]]()
        if weight := demonstration_weight(config, step, self._schedule.steps):
            episodes += [(calls, weight) for calls in self._schedule.demonstrations(step)]
        if count := config.replay.successes:
            past, seed = self.past.groups(self._played_until(step - 1)), derive_seed(config.run.seed, "replay", step)
            read = cache(self.past.episodes)
            for earlier, number in choose_successes(groups, past, count, seed):
                episodes.append((self.past.samples(read(earlier)[number]), config.replay.weight))
        return imitated(episodes)

    def to_reuse(self, step: int) -> Iterator[list[Sample]]:
        """A batch for each further update: the recent ones that have a gradient, in turn from the newest."""
        settings = self._config.replay
        recent = self._played_until(step)[-settings.batches :]
        batches = filter(None, map(self._with_gradient, reversed(recent)))
        return itertools.islice(itertools.cycle(batches), settings.updates)

    def _selected(self, task: str, step: int, specs: list[GroupSpec]) -> list[GroupSpec]:
        """A batch starts up to `rollout.max_staleness` steps early, and knows only those that had ended by then."""
        config, settings = self._config, self._config.selection
        known = self._played_until(step - 1 - config.rollout.max_staleness)
        past = [group for group in self.past.groups(known) if group.task == task]
        passed = self._schedule.trainable(task, [group.item for group in past if group.successes])
        candidates = [*self._schedule.upcoming(task, step, settings.candidates), *passed]
        seed = derive_seed(config.run.seed, "selection", task, step)
        items = choose_items(candidates, past, len(specs), settings.decay, seed)
        return [replace(spec, item=item) for spec, item in zip(specs, items, strict=True)]

    def _played_until(self, step: int) -> range:
        return range(self._config.imitation.warmup_steps + 1, step + 1)

    def _with_gradient(self, step: int) -> list[Sample]:
        """The groups that were trained on; or none, if they all scored alike and there is no teacher."""
        episodes = [
            one for one in self.past.episodes(step) if one["calls"] and one["calls"][0]["advantage"] is not None
        ]
        if not (self._config.teacher.path or any(call["advantage"] for one in episodes for call in one["calls"])):
            return []
        samples = (sample for member, episode in enumerate(episodes) for sample in self.past.samples(episode, member))
        return [replace(sample, reused=True) for sample in samples]
