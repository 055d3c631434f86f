"""GRPO: an episode's advantage is how its reward compares with the others on the same item."""

from collections.abc import Sequence

from rollmesh.algorithms import per_turn
from rollmesh.algorithms.advantage import Advantage, BatchAdvantages, Scored, by_turn
from rollmesh.algorithms.rewards import scores
from rollmesh.algorithms.settings import AdvantageSettings
from rollmesh.types import Group


def compute_advantages(
    groups: Sequence[Group], scored: Sequence[Sequence[Scored]], config: AdvantageSettings
) -> BatchAdvantages:
    return [[list(map(Advantage, by_call)) for by_call in own] for own in advantages(groups, scored, config)]


def advantages(
    groups: Sequence[Group], scored: Sequence[Sequence[Scored]], config: AdvantageSettings
) -> list[list[list[float]]]:
    """KL is charged after normalising. Before, it would be all that parts equal episodes, and be scaled up to 1."""
    if config.reward.per_turn:
        return [per_turn.compared(members, config.reward, config.algorithm.scale_by_std) for members in scored]

    def by_call(one: Scored, score: float) -> list[float]:
        return by_turn(score - one.kl_penalty, one.episode, config.reward.turn_discount)

    totals = [[episode.reward for episode in group.episodes] for group in groups]
    return [list(map(by_call, *pair)) for pair in zip(scored, scores(groups, totals, config), strict=True)]
