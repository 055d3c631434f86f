"""From scored episodes to the learner's samples. An estimator is a pure function that credits each call."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rollmesh.algorithms import gigpo, grpo, ppo
from rollmesh.algorithms.credit import Credits, Scored
from rollmesh.config import Config
from rollmesh.config.schema import KlConfig
from rollmesh.types import Call, Episode, Group, Reading, Sample

ESTIMATORS: dict[str, Callable[[Sequence[Group], Sequence[Sequence[Scored]], Config], Credits]] = {
    "grpo": grpo.credits,
    "gigpo": gigpo.credits,
    "ppo": ppo.credits,
}

Advantages = Sequence[list[list[float]] | None]
"""By group, episode and call, where a call's is the mean of its tokens'. A filtered group has none."""


def to_samples(groups: Sequence[Group], kept: Sequence[bool], version: int) -> list[Sample]:
    """Every call of the groups that are kept, in its own context and as yet without an advantage."""
    return [
        Sample(
            *(context, call.sampled, call.logprobs, call.temperature, 0.0, number, member, call.images),
            stale=call.version != version,
        )
        for number, group in enumerate(groups)
        for member, episode in enumerate(group.episodes if kept[number] else ())
        for call, context in zip(episode.calls, episode.contexts(), strict=True)
    ]


def estimate(groups: Sequence[Group], samples: Sequence[Sample], config: Config) -> tuple[list[Sample], Advantages]:
    """Give the samples, which carry their readings, their advantages. Filtered groups still count in baselines."""
    own: dict[tuple[int, int], list[Sample]] = {}
    for sample in samples:
        own.setdefault((sample.group, sample.episode), []).append(sample)
    scored = [
        [_scored(episode, own.get((number, member), ()), config.kl) for member, episode in enumerate(group.episodes)]
        for number, group in enumerate(groups)
    ]
    credits = ESTIMATORS[config.algorithm.name](groups, scored, config)
    credited = [
        replace(sample, advantage=credit.advantage, returns=credit.returns)
        for (number, member), calls in own.items()
        for sample, credit in zip(calls, credits[number][member], strict=True)
    ]
    return credited, _means(credits, own)


def _scored(episode: Episode, samples: Sequence[Sample], kl: KlConfig) -> Scored:
    readings = tuple(sample.reading for sample in samples) or (Reading(),) * len(episode.calls)
    return Scored(episode, readings, tuple(_costs(*pair, kl) for pair in zip(episode.calls, readings, strict=True)))


def _costs(call: Call, reading: Reading, kl: KlConfig) -> tuple[float, ...]:
    if kl.where != "reward" or not reading.reference:
        return (0.0,) * len(call.sampled)
    differences = [theirs - ours for ours, theirs in zip(call.logprobs, reading.reference, strict=True)]
    if kl.estimator == "kl":
        return tuple(-kl.coef * difference for difference in differences)
    return tuple(kl.coef * min(math.expm1(min(difference, 20)) - min(difference, 20), 10) for difference in differences)


def _means(credits: Credits, trained: Mapping[tuple[int, int], object]) -> Advantages:
    def mean(value: float | tuple[float, ...]) -> float:
        return statistics.fmean(value) if isinstance(value, tuple) else value

    numbers = {number for number, _ in trained}
    return [
        [[mean(call.advantage) for call in calls] for calls in group] if number in numbers else None
        for number, group in enumerate(credits)
    ]
