"""Actor-critic PPO: GAE across an episode's turns.

The critic values the state before each sampled token. Gamma and lambda act from one turn to the next, and are 1 within
a reply, so that a long reply does not fade its own reward.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollmesh.algorithms.credit import Credit, Credits, Scored
from rollmesh.algorithms.rewards import EPSILON, all_equal, scores, turn_rewards
from rollmesh.config import Config
from rollmesh.config.schema import AlgorithmConfig
from rollmesh.types import Group


def credits(groups: Sequence[Group], scored: Sequence[Sequence[Scored]], config: Config) -> Credits:
    rewards = [[turn_rewards(one.episode) for one in own] for own in scored]
    if config.reward.normalize != "auto":  # a normalised score belongs to the episode, and so to its last turn
        totals = scores(groups, [[one.episode.reward for one in own] for own in scored], config)
        rewards = [
            [[0.0] * (len(turns) - 1) + [total] if turns else [] for turns, total in zip(*pair, strict=True)]
            for pair in zip(rewards, totals, strict=True)
        ]

    def estimated(charged: bool) -> Credits:
        return [
            [_gae(one, turns, config.algorithm, charged) for one, turns in zip(*pair, strict=True)]
            for pair in zip(scored, rewards, strict=True)
        ]

    return _whitened(estimated(True), estimated(False)) if config.algorithm.whiten else estimated(True)


def _gae(one: Scored, rewards: Sequence[float], config: AlgorithmConfig, charged: bool) -> list[Credit]:
    """Nothing follows the last turn, also where a limit ended the episode: it was scored as it stood."""
    found, ahead = [], 0.0
    for reward, reading, costs in reversed(list(zip(rewards, one.readings, one.costs, strict=True))):
        if not reading.values:  # a filtered group, or a dry run
            found.append(Credit(0.0))
            continue
        returns = reward + config.gamma * ahead - charged * np.cumsum(costs[::-1])[::-1]
        found.append(Credit(tuple((returns - reading.values).tolist()), tuple(returns.tolist())))
        ahead = (1 - config.lam) * reading.values[0] + config.lam * returns[0]
    return found[::-1]


def _whitened(found: Credits, uncharged: Credits) -> Credits:
    """One episode alone is left as it is: centring it would erase whether it went well.

    What differs by KL alone is not scaled up, since that may be mere rounding between sampler and learner.
    """

    def flat(credits: Credits) -> list[float]:
        return [value for group in credits for calls in group for call in calls for value in _by_token(call)]

    if sum(bool(calls and calls[0].returns) for group in found for calls in group) < 2:
        return found
    values = np.array(flat(found))
    mean, factor = values.mean(), 1 / (values.std(ddof=1) + EPSILON)
    if all_equal(flat(uncharged)):
        factor = 0.0 if all_equal(values.tolist()) else 1.0

    def white(call: Credit) -> Credit:
        return replace(call, advantage=tuple(((call.advantage - mean) * factor).tolist())) if call.returns else call

    return [[list(map(white, calls)) for calls in group] for group in found]


def _by_token(call: Credit) -> tuple[float, ...]:
    return call.advantage if isinstance(call.advantage, tuple) else ()
