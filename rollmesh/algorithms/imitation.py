"""Samples that are imitated: demonstrations, and successes that are replayed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rollmesh.config.schema import Config
from rollmesh.types import Sample


def demonstration_weight(config: Config, step: int, steps: int) -> float:
    """1 where nothing is played. From the first batch on, it falls evenly from `imitation.weight` to 0."""
    if config.only_imitates(step):
        return 1.0
    settings = config.imitation
    gone = (step - settings.warmup_steps - 1) / (settings.fade_steps or steps - settings.warmup_steps)
    return settings.weight * max(1 - gone, 0)


def imitated(episodes: Iterable[tuple[Sequence[Sample], float]]) -> list[Sample]:
    """The calls of these episodes, each of which comes with its weight."""
    return [
        replace(call, advantage=0.0, group=number, episode=0, stale=True, imitation=weight)
        for number, (calls, weight) in enumerate(episodes)
        for call in calls
    ]
