"""Shares a prefix among passes, where the sequences that start with it are too many for one.

The prefix is a trunk, and gets a pass of its own. The passes of its branches read its keys and values. Its activations
are held meanwhile, so the branches get what it leaves of the budget, and at least a quarter.
"""

from dataclasses import replace

import numpy as np

from rollmesh.models.rows import Rows

LEAST_SAVING = 0.1
"""Of the tokens. A trunk makes passes smaller and more, which a lesser saving would not pay for."""


def with_trunks(rows: Rows, budget: int) -> list[list[Rows]]:
    """Each list is a trunk and then its branches, or else a whole tree alone."""
    limit = int(rows.lengths.max(initial=budget))
    found, plain, undecided = [], [], [np.arange(len(rows))] if len(rows) else []
    while undecided:
        places = undecided.pop()
        if (own := rows.take(places)).nodes <= limit:
            plain.append(places)
            continue
        near, floors, others = _around_longest(own, limit)
        undecided += [places[part] for part in others if len(part)]
        together = own.take(near)
        passes = _split(together, floors[near], limit)
        as_trees = sum(part.nodes for part in together.cut(limit))
        if sum(part.nodes for part in passes) <= (1 - LEAST_SAVING) * as_trees:
            found.append(passes)
        else:
            plain.append(places[near])
    trees = rows.take(np.sort(np.concatenate(plain))).cut(limit) if plain else []
    return found + [[tree] for tree in trees]


def _around_longest(rows: Rows, limit: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The trunk is the longest row up to its last fork.

    Returns the places of the rows that go with it, how much of each row it holds, and the sets of rows that are left.
    """
    longest = int(rows.lengths.argmax())
    before = np.minimum.accumulate(rows.shared[longest:0:-1])[::-1]
    common = np.concatenate([before, [rows.lengths[longest]], np.minimum.accumulate(rows.shared[longest + 1 :])])
    trunk = int(common[common < rows.lengths].max())

    # The rows that leave the longest one by the same token are a subtree, and stay together.
    is_first = rows.shared <= common
    starts, subtree = np.flatnonzero(is_first), is_first.cumsum() - 1
    nodes = np.add.reduceat(rows.lengths - np.maximum(rows.shared, common), starts)
    fits = np.maximum.reduceat(rows.lengths - common, starts) <= _room(trunk, limit)
    gains = common[starts] >= LEAST_SAVING * np.minimum(nodes, limit)
    apart = [part for part, kept in zip(np.split(np.arange(len(rows)), starts[1:]), gains, strict=True) if not kept]
    near, too_deep = (np.flatnonzero((gains & wanted)[subtree]) for wanted in (fits, ~fits))
    return near, np.minimum(common, trunk), [too_deep, *apart]


def _room(trunk: int, limit: int) -> int:
    return max(limit - trunk, limit // 4)


def _split(rows: Rows, floors: np.ndarray, limit: int) -> list[Rows]:
    order = np.argsort(floors, kind="stable")
    trunk = Rows(rows.indices[order], floors[order], np.concatenate([[0], floors[order][:-1]]), 0 * floors)
    rows, goes_on = replace(rows, floors=floors), floors < rows.lengths
    # From the last fork to the first, which is depth-first order for nodes that come after all of the trunk's.
    branches = [rows.take(np.flatnonzero(goes_on & (floors == fork))) for fork in np.unique(floors[goes_on])[::-1]]
    return [trunk, *Rows.joined(branches).cut(_room(trunk.nodes, limit))]
