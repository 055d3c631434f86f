"""Merges token sequences into prefix trees, so that what they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order: node j is node i or an ancestor of it exactly when `j <= i < ends[j]`.

    `paths` gives the nodes of each sequence in the tree, by that sequence's index.
    """

    tokens: np.ndarray
    depths: np.ndarray
    ends: np.ndarray
    paths: dict[int, np.ndarray]

    @classmethod
    def of_one(cls) -> "Tree":
        """One token, on no sequence's path."""
        zero = np.zeros(1, dtype=np.int64)
        return cls(zero, zero, zero + 1, {})

    def __len__(self) -> int:
        return len(self.tokens)

    def sums_above(self, values: np.ndarray) -> np.ndarray:
        """For each node, the sum of its ancestors' values."""
        changes = np.concatenate([[0], values])
        np.subtract.at(changes, self.ends, values)
        return changes.cumsum()[:-1]


def pack(sequences: Sequence[Sequence[int]], budget: int, branching: bool = True) -> list[Tree]:
    """Trees of at most `budget` nodes, or of as many as the longest sequence has.

    Without `branching` each tree is one plain row: only sequences that continue each other are merged.
    """
    arrays = [np.asarray(sequence, dtype=">i8") for sequence in sequences]  # big-endian, so that bytes sort as tokens
    order = sorted(range(len(arrays)), key=lambda index: arrays[index].tobytes())
    rows = [arrays[index] for index in order]
    shared = [_shared(rows[index - 1], row) if index else 0 for index, row in enumerate(rows)]
    budget = max([budget, *map(len, rows)])

    trees = []
    start = 0
    while start < len(rows):
        size, stop, cuts = len(rows[start]), start + 1, []
        while stop < len(rows) and (branching or shared[stop] == len(rows[stop - 1])):
            if 2 * size >= budget:
                cuts.append(stop)
            size += len(rows[stop]) - shared[stop]
            if size > budget:
                # What two neighbours share is paid twice when a cut parts them, so cut where they share least.
                stop = min(reversed(cuts), key=shared.__getitem__, default=stop)
                break
            stop += 1
        trees.append(_build(order[start:stop], rows[start:stop], [0, *shared[start + 1 : stop]]))
        start = stop
    return trees


def deal(trees: Sequence[Tree], workers: int) -> list[list[Tree]]:
    """Share trees out in rounds, largest first, so that workers wait for each other as little as they can."""
    ordered = sorted(trees, key=len, reverse=True)
    return [ordered[rank::workers] for rank in range(workers)]


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _build(indices: Sequence[int], rows: Sequence[np.ndarray], shared: Sequence[int]) -> Tree:
    size = sum(map(len, rows)) - sum(shared)
    tokens, depths, ends = np.zeros((3, size), dtype=np.int64)
    paths = {}
    path = np.zeros(0, dtype=np.int64)
    used = 0
    for index, row, common in zip(indices, rows, shared, strict=True):
        nodes = np.arange(used, used + len(row) - common)
        used += len(nodes)
        tokens[nodes] = row[common:]
        depths[nodes] = np.arange(common, len(row))
        path = paths[index] = np.concatenate([path[:common], nodes])
        ends[path] = used
    return Tree(tokens, depths, ends, paths)
