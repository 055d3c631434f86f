"""From scored episodes to the learner's samples. An estimator is a pure function that gives each call its advantage."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rollmesh.algorithms import shapes
from rollmesh.algorithms.advantage import Advantage, BatchAdvantages, Scored, by_turn
from rollmesh.algorithms.registry import ESTIMATORS as ESTIMATORS
from rollmesh.algorithms.registry import find_estimator
from rollmesh.algorithms.settings import AdvantageSettings
from rollmesh.config.schema import KlConfig
from rollmesh.errors import RunError
from rollmesh.models.contexts import linked_contexts
from rollmesh.types import Call, Episode, ForwardResult, Group, Sample
from rollmesh.utils.functions import Function
from rollmesh.utils.redaction import describe

log = logging.getLogger(__name__)

Advantages = Sequence[list[list[float]] | None]
"""By group, episode and call, where a call's is the mean of its tokens'. A filtered group has none."""


def to_samples(groups: Sequence[Group], kept: Sequence[bool], version: int, weights: str = "") -> list[Sample]:
    """Every call of the groups that are kept, in its own context and as yet without an advantage.

    The learner is at `version`, with the weights of that name.
    """
    return [
        Sample(
            *(context, call.sampled, call.logprobs, call.temperature, 0.0, number, member, call.images),
            stale=episode.weights not in ("", weights) or _is_stale(call, version),
            forced=call.forced,
        )
        for number, group in enumerate(groups)
        for member, episode in enumerate(group.episodes if kept[number] else ())
        for call, context in zip(episode.calls, linked_contexts(episode.calls), strict=True)
    ]


def _is_stale(call: Call, version: int) -> bool | tuple[bool, ...]:
    if call.updates and call.last_version == version:
        return tuple(own != version for own in call.versions)
    return call.version != version or bool(call.updates)


def estimate(
    groups: Sequence[Group], samples: Sequence[Sample], config: AdvantageSettings, estimator: Function | None = None
) -> tuple[list[Sample], Advantages]:
    """Give the samples, which carry their readings, their advantages. Filtered groups still count in baselines."""
    own: dict[tuple[int, int], list[Sample]] = {}
    for sample in samples:
        own.setdefault((sample.group, sample.episode), []).append(sample)
    scored = [
        [_scored(episode, own.get((number, member), ()), config.kl) for member, episode in enumerate(group.episodes)]
        for number, group in enumerate(groups)
    ]
    advantages = _advantages(estimator or find_estimator(config.algorithm), groups, scored, config)
    estimated = [
        replace(sample, advantage=call.advantage, returns=call.returns)
        for (number, member), calls in own.items()
        for sample, call in zip(calls, advantages[number][member], strict=True)
    ]
    return estimated, _means(advantages, own)


def _advantages(
    estimator: Function, groups: Sequence[Group], scored: list[list[Scored]], config: AdvantageSettings
) -> BatchAdvantages:
    """The estimator is spared the groups that lost all of their episodes to faults."""
    played = [group for group in groups if group.episodes]
    if not played:
        return [[] for _ in groups]
    offered = {"groups": list(played), "scored": [members for members in scored if members], "config": config}
    try:
        result = shapes.as_lists(estimator(offered))
    except Exception as error:
        log.exception("%s failed", estimator.title)
        raise RunError(f"{estimator.title} failed: {describe(error)}") from error
    episodes = iter(shapes.by_episode(result, played, estimator.title))

    def finished(one: Scored, values: list[float | Advantage]) -> list[Advantage]:
        """A plain number still lacks the turn's discount; and KL, unless the estimator asked to see that."""
        kl_penalty = 0.0 if "scored" in estimator.parameters else one.kl_penalty
        discounts = by_turn(1.0, one.episode, config.reward.turn_discount)
        return [
            value if isinstance(value, Advantage) else Advantage((value - kl_penalty) * discount)
            for value, discount in zip(values, discounts, strict=True)
        ]

    return [[finished(member, next(episodes)) for member in members] for members in scored]


def _scored(episode: Episode, samples: Sequence[Sample], kl: KlConfig) -> Scored:
    readings = tuple(sample.reading for sample in samples) or (ForwardResult(),) * len(episode.calls)
    kl_penalties = tuple(_kl_penalties(*pair, kl) for pair in zip(episode.calls, readings, strict=True))
    return Scored(episode, readings, kl_penalties, trained=bool(samples))


def _kl_penalties(call: Call, reading: ForwardResult, kl: KlConfig) -> tuple[float, ...]:
    if kl.where != "reward" or not reading.reference:
        return (0.0,) * len(call.sampled)
    differences = [theirs - ours for ours, theirs in zip(call.logprobs, reading.reference, strict=True)]
    if kl.estimator == "kl":
        return tuple(-kl.coef * difference for difference in differences)
    return tuple(kl.coef * min(math.expm1(min(difference, 20)) - min(difference, 20), 10) for difference in differences)


def _means(advantages: BatchAdvantages, trained: Mapping[tuple[int, int], object]) -> Advantages:
    def mean(value: float | tuple[float, ...]) -> float:
        return statistics.fmean(value) if isinstance(value, tuple) else value

    numbers = {number for number, _ in trained}
    return [
        [[mean(call.advantage) for call in calls] for calls in group] if number in numbers else None
        for number, group in enumerate(advantages)
    ]
