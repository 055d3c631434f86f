"""REINFORCE++: returns without a critic, whitened over the batch's tokens."""

from collections.abc import Callable, Sequence

import numpy as np

from rollmesh.algorithms.advantage import Advantage, BatchAdvantages, Scored, by_turn
from rollmesh.algorithms.rewards import normalise, turn_rewards
from rollmesh.algorithms.settings import AdvantageSettings
from rollmesh.algorithms.whitening import whitened


def compute_advantages(scored: Sequence[Sequence[Scored]], config: AdvantageSettings) -> BatchAdvantages:
    """A token's return is what was earned from it on. Gamma acts from one turn to the next, as under PPO."""

    def returns(members: Sequence[Scored], charged: bool) -> list[list[Advantage]]:
        return [_returns(member, config.algorithm.gamma, charged) for member in members]

    return _over_batch(returns, scored, config)


def compute_advantages_with_baseline(scored: Sequence[Sequence[Scored]], config: AdvantageSettings) -> BatchAdvantages:
    """Every token starts from its episode's reward, less the group's mean."""

    def centred(members: Sequence[Scored], charged: bool) -> list[list[Advantage]]:
        totals = [
            member.episode.reward - member.episode.penalty - (member.kl_penalty if charged else 0.0)
            for member in members
        ]
        found = []
        for member, total in zip(members, normalise(totals, scale_by_std=False), strict=True):
            values = by_turn(total + member.episode.penalty, member.episode, config.reward.turn_discount)
            calls = zip(values, member.episode.calls, strict=True)
            found.append([Advantage((value,) * len(call.sampled)) for value, call in calls])
        return found

    return _over_batch(centred, scored, config)


def _returns(one: Scored, gamma: float, charged: bool) -> list[Advantage]:
    found, ahead = [], 0.0
    for reward, kl_penalties in reversed(list(zip(turn_rewards(one.episode), one.kl_penalties, strict=True))):
        start = reward + gamma * ahead
        returns = start - charged * np.cumsum(kl_penalties[::-1])[::-1]
        found.append(Advantage(tuple(returns.tolist())))
        ahead = start - charged * sum(kl_penalties)
    return found[::-1]


def _over_batch(
    of_group: Callable[[Sequence[Scored], bool], list[list[Advantage]]],
    scored: Sequence[Sequence[Scored]],
    config: AdvantageSettings,
) -> BatchAdvantages:
    """`of_group` is told whether to charge KL. A filtered group has no part in the whitening."""

    def estimated(charged: bool) -> BatchAdvantages:
        found = []
        for members in scored:
            if any(member.trained for member in members):
                found.append(of_group(members, charged))
            else:
                found.append([[Advantage(0.0)] * len(member.episode.calls) for member in members])
        return found

    return whitened(estimated(True), estimated(False)) if config.algorithm.whiten else estimated(True)
