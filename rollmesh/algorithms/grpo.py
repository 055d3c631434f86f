"""GRPO: an episode's advantage is how its reward compares with the others on the same item."""

from collections.abc import Sequence

from rollmesh.algorithms.credit import Credit, Credits, Scored
from rollmesh.algorithms.rewards import scores
from rollmesh.config import Config
from rollmesh.types import Group


def credits(groups: Sequence[Group], scored: Sequence[Sequence[Scored]], config: Config) -> Credits:
    return [[list(map(Credit, by_call)) for by_call in own] for own in advantages(groups, scored, config)]


def advantages(groups: Sequence[Group], scored: Sequence[Sequence[Scored]], config: Config) -> list[list[list[float]]]:
    totals = [[one.episode.reward - sum(map(sum, one.costs)) for one in own] for own in scored]
    return [
        [
            [score * config.reward.turn_discount**later for later in reversed(range(len(episode.calls)))]
            for episode, score in zip(group.episodes, own, strict=True)
        ]
        for group, own in zip(groups, scores(groups, totals, config), strict=True)
    ]
