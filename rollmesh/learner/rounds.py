"""Chooses which rows each worker computes in which pass."""

import itertools
from collections.abc import Iterator, Sequence

from rollmesh.models.prefix_tree import deal
from rollmesh.models.rows import Rows
from rollmesh.models.trunks import with_trunks

Round = Sequence[Sequence[Rows]]
"""For each worker: a tree, or a trunk and its branches, or nothing. In each pass, all wait for the slowest."""

_SLACK = 1, 1.1, 1.25, 1.5  # smaller trees share less, so an even share of the nodes may be too little for them


def lay_out(rows: Rows, budget: int, workers: int, branching: bool, trunks: bool) -> list[Round]:
    """The quickest of a few layouts. It has at least one round."""
    layouts = _candidates(rows, budget, workers, branching, trunks)
    dealt = (deal(layout, workers, lambda passes: sum(part.cost for part in passes)) for layout in layouts)
    rounds: list[Round] = min((list(itertools.zip_longest(*hands, fillvalue=())) for hands in dealt), key=duration)
    return rounds or [[()] * workers]


def duration(rounds: Sequence[Round]) -> float:
    together = (passes for one in rounds for passes in itertools.zip_longest(*one))
    return sum(max(part.cost for part in passes if part) for passes in together)


def _candidates(rows: Rows, budget: int, workers: int, branching: bool, trunks: bool) -> Iterator[list[list[Rows]]]:
    trees = rows.cut(budget, branching)
    yield [[tree] for tree in trees]
    if branching and trunks and len(trees) > 1:
        yield with_trunks(rows, budget)
    if spare := -len(trees) % workers:
        share = sum(tree.nodes for tree in trees) / (len(trees) + spare)
        for smaller in (int(slack * share) + 1 for slack in _SLACK):
            if smaller < budget:
                yield [[tree] for tree in rows.cut(smaller, branching)]
