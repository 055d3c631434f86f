"""Success replay: a group that never succeeded has no gradient, so earlier successes are imitated in its place."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rollmesh.types import Group, GroupRecord

KEPT_BY_ITEM = 8
KEPT_BY_TASK = 64

Place = tuple[int, int]
"""An episode's step, and its number in that step's file."""


def choose_successes(groups: Sequence[Group], past: Sequence[GroupRecord], count: int, seed: int) -> list[Place]:
    """`count` for each group that failed: of its item's last successes, or else of its task's. None comes twice."""
    by_item: dict[tuple[str, int], list[Place]] = defaultdict(list)
    by_task: dict[str, list[Place]] = defaultdict(list)
    for record in past:
        for number in record.successes:
            by_item[record.task, record.item].append((record.step, number))
            by_task[record.task].append((record.step, number))
    random, chosen = np.random.RandomState(seed % 2**32), list[Place]()
    for group in groups:
        if group.episodes and not any(episode.success for episode in group.episodes):
            task, item = group.spec.task, group.spec.item
            kept = by_item[task, item][-KEPT_BY_ITEM:] or by_task[task][-KEPT_BY_TASK:]
            free = [place for place in kept if place not in chosen]
            chosen += [free[index] for index in random.permutation(len(free))[:count]]
    return chosen
