"""GRPO: an episode's advantage is how its reward compares with the others on the same item."""

import statistics
from collections.abc import Sequence

from rollmesh.config.schema import AlgorithmConfig
from rollmesh.types import Group

EPSILON = 1e-6


def normalise(rewards: Sequence[float], scale_by_std: bool = True) -> list[float]:
    """Rewards less their mean, over their sample standard deviation plus `EPSILON`."""
    # The same rewards summed in another order differ in the last bits. Adam would scale that noise up to a full step.
    if len(rewards) < 2 or max(rewards) - min(rewards) <= 1e-12 * max(1.0, *map(abs, rewards)):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    scale = statistics.stdev(rewards) + EPSILON if scale_by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]


def advantages(group: Group, config: AlgorithmConfig) -> list[list[float]]:
    values = normalise([episode.reward for episode in group.episodes], config.scale_by_std)
    return [[value] * len(episode.calls) for episode, value in zip(group.episodes, values, strict=True)]
