"""Actor-critic PPO: GAE across an episode's turns.

The critic values the state before each sampled token. Gamma and lambda act from one turn to the next, and are 1 within
a reply, so that a long reply does not fade its own reward.
"""

from collections.abc import Sequence

import numpy as np

from rollmesh.algorithms import per_turn
from rollmesh.algorithms.advantage import Advantage, BatchAdvantages, Scored
from rollmesh.algorithms.rewards import scores, turn_rewards
from rollmesh.algorithms.settings import AdvantageSettings
from rollmesh.algorithms.whitening import whitened
from rollmesh.config.schema import AlgorithmConfig
from rollmesh.types import Group


def compute_advantages(
    groups: Sequence[Group], scored: Sequence[Sequence[Scored]], config: AdvantageSettings
) -> BatchAdvantages:
    rewards = [[turn_rewards(member.episode) for member in own] for own in scored]
    if config.reward.normalize != "auto":  # a normalised score belongs to the episode, and so to its last turn
        totals = scores(groups, [[member.episode.reward for member in own] for own in scored], config)
        rewards = [
            [[0.0] * (len(turns) - 1) + [total] if turns else [] for turns, total in zip(*pair, strict=True)]
            for pair in zip(rewards, totals, strict=True)
        ]
    algorithm = config.algorithm
    if config.reward.per_turn:  # a turn's score holds all of its episode's reward, so nothing may follow it
        algorithm = algorithm.model_copy(update={"gamma": 0.0})
        rewards = [
            [[one.episode.reward - charge for charge in per_turn.charges(one.episode, config.reward)] for one in own]
            for own in scored
        ]

    def estimated(charged: bool) -> BatchAdvantages:
        return [
            [_gae(member, turns, algorithm, charged) for member, turns in zip(*pair, strict=True)]
            for pair in zip(scored, rewards, strict=True)
        ]

    return whitened(estimated(True), estimated(False)) if config.algorithm.whiten else estimated(True)


def _gae(one: Scored, rewards: Sequence[float], config: AlgorithmConfig, charged: bool) -> list[Advantage]:
    """Nothing follows the last turn, also where a limit ended the episode: it was scored as it stood."""
    found, ahead = [], 0.0
    for reward, reading, kl_penalties in reversed(list(zip(rewards, one.readings, one.kl_penalties, strict=True))):
        if not reading.values:  # a filtered group, or a dry run
            found.append(Advantage(0.0))
            continue
        returns = reward + config.gamma * ahead - charged * np.cumsum(kl_penalties[::-1])[::-1]
        found.append(Advantage(tuple((returns - reading.values).tolist()), tuple(returns.tolist())))
        ahead = (1 - config.lam) * reading.values[0] + config.lam * returns[0]
    return found[::-1]
