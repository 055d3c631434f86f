"""Advantage estimators. Each is a pure function from a group to an advantage for each call of each episode."""

from collections.abc import Callable, Sequence

from rollmesh.algorithms import gigpo, grpo
from rollmesh.config.schema import AlgorithmConfig
from rollmesh.types import Group, Sample

ESTIMATORS: dict[str, Callable[[Group, AlgorithmConfig], list[list[float]]]] = {
    "grpo": grpo.advantages,
    "gigpo": gigpo.advantages,
}

Advantages = list[list[list[float]]]
"""By group, episode and call."""


def estimate(groups: Sequence[Group], config: AlgorithmConfig) -> Advantages:
    return [ESTIMATORS[config.name](group, config) for group in groups]


def to_samples(groups: Sequence[Group], advantages: Advantages) -> list[Sample]:
    """Every call of every episode, in its own context and with its advantage."""
    return [
        Sample(context, call.sampled, call.logprobs, call.temperature, advantage, number, member, call.images)
        for number, (group, by_episode) in enumerate(zip(groups, advantages, strict=True))
        for member, (episode, by_call) in enumerate(zip(group.episodes, by_episode, strict=True))
        for call, context, advantage in zip(episode.calls, episode.contexts(), by_call, strict=True)
    ]
