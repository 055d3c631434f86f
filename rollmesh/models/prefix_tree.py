"""Merges token sequences into prefix trees, so that what they share is computed once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rollmesh.models.rows import Rows

T = TypeVar("T")


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order: node j is node i or an ancestor of it exactly when `j <= i < ends[j]`.

    `paths` gives the nodes of each sequence in the tree, by that sequence's index. The first `cached` nodes are a
    trunk's, which an earlier pass has computed.
    """

    tokens: np.ndarray
    depths: np.ndarray
    ends: np.ndarray
    paths: Mapping[int, np.ndarray]
    cached: int = 0

    @classmethod
    def of_one(cls) -> "Tree":
        """One token, on no sequence's path."""
        zero = np.zeros(1, dtype=np.int64)
        return cls(zero, zero, zero + 1, {})

    @classmethod
    def of(cls, rows: Rows, sequence: Callable[[int], Any]) -> "Tree":
        """`sequence` gives the tokens of a row by its index."""
        used = cached = int(rows.shared[0])
        tokens, depths, ends = np.zeros((3, cached + rows.nodes), dtype=np.int64)
        path, tips = np.arange(cached), {}
        tokens[path], depths[path] = sequence(int(rows.indices[0]))[:cached], path
        for index, length, shared in np.stack([rows.indices, rows.lengths, rows.shared], 1).tolist():
            nodes = np.arange(used, used + length - shared)
            used += len(nodes)
            if len(nodes):
                tokens[nodes], depths[nodes] = sequence(index)[shared:length], np.arange(shared, length)
            path = np.concatenate([path[:shared], nodes])
            ends[path], tips[index] = used, int(path[-1]) if length else -1
        return cls(tokens, depths, ends, _Paths(ends, tips), cached)

    def __len__(self) -> int:
        """The nodes that its pass computes."""
        return len(self.tokens) - self.cached

    def sums_above(self, values: np.ndarray) -> np.ndarray:
        """For each node, the sum of its ancestors' values."""
        changes = np.concatenate([[0], values])
        np.subtract.at(changes, self.ends, values)
        return changes.cumsum()[:-1]


class _Paths(Mapping[int, np.ndarray]):
    """Made on demand, since together they are quadratic in a conversation's turns."""

    def __init__(self, ends: np.ndarray, tips: Mapping[int, int]) -> None:
        self._ends, self._tips = ends, tips

    def __getitem__(self, index: int) -> np.ndarray:
        tip = self._tips[index]
        return np.flatnonzero(self._ends[: tip + 1] > tip)

    def __iter__(self) -> Iterator[int]:
        return iter(self._tips)

    def __len__(self) -> int:
        return len(self._tips)


def pack(sequences: Sequence[Sequence[int]], budget: int, branching: bool = True) -> list[Tree]:
    """Trees of at most `budget` nodes, or of as many as the longest sequence has.

    Without `branching` each tree is one plain row: only sequences that continue each other are merged.
    """
    return [Tree.of(part, sequences.__getitem__) for part in Rows.of(sequences).cut(budget, branching)]


def deal(trees: Sequence[T], workers: int, cost: Callable[[Any], float] = len) -> list[list[T]]:
    """Share trees out in rounds, dearest first, so that workers wait for each other as little as they can."""
    ordered = sorted(trees, key=cost, reverse=True)
    return [ordered[rank::workers] for rank in range(workers)]
