"""Sorts token sequences by their prefixes, and cuts them into passes. All that follows the sorting needs no tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rollmesh.models.contexts import shared_length

_ATTENTION_DEPTH = 16_384  # about where a token's attention costs as much as the rest of it, in a model of a few B


@dataclass(frozen=True)
class Rows:
    """Sequences in depth-first order: each one's index, its length, and how much it shares with the one before.

    A row's first `floors` ids are computed by an earlier pass. The first row shares just those.
    """

    indices: np.ndarray
    lengths: np.ndarray
    shared: np.ndarray
    floors: np.ndarray

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int] | np.ndarray]) -> "Rows":
        """Holds each distinct prefix once, and one whole sequence at a time."""
        root = _Edge(np.zeros(0, np.int64))
        for index, sequence in enumerate(sequences):
            root.insert(np.asarray(sequence, np.int64)).ending.append(index)
        found, shared, stack = [], 0, [(root, 0)]
        while stack:
            edge, start = stack.pop()
            shared, length = min(shared, start), start + len(edge.tokens)
            for index in edge.ending:
                found.append((index, length, shared, 0))
                shared = length
            stack += [(edge.children[token], length) for token in sorted(edge.children, reverse=True)]
        return cls(*np.array(found, np.int64).reshape(-1, 4).T)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def nodes(self) -> int:
        """The tokens that one pass over them computes."""
        return int((self.lengths - self.shared).sum())

    @property
    def cost(self) -> float:
        """Of that pass, in tokens without attention."""
        return self.nodes + float((self.lengths**2 - self.shared**2).sum()) / (2 * _ATTENTION_DEPTH)

    def take(self, places: np.ndarray) -> "Rows":
        """The rows at these places, which ascend."""
        floors = self.floors[places]
        between = np.minimum.reduceat(self.shared[: places[-1] + 1], places[:-1] + 1) if len(places) > 1 else floors[:0]
        return Rows(self.indices[places], self.lengths[places], np.concatenate([floors[:1], between]), floors)

    def cut(self, budget: int, branching: bool = True) -> list["Rows"]:
        """Parts of at most `budget` nodes, or of as many as the longest row has.

        Without `branching`, only rows that continue each other stay together.
        """
        lengths, shared = (self.lengths - self.floors).tolist(), (self.shared - self.floors).tolist()
        budget = max([budget, *lengths])
        parts, start = [], 0
        while start < len(self):
            size, stop, cuts = lengths[start], start + 1, []
            while stop < len(self) and (branching or shared[stop] == lengths[stop - 1]):
                if 2 * size >= budget:
                    cuts.append(stop)
                size += lengths[stop] - shared[stop]
                if size > budget:
                    # What two neighbours share is paid twice when a cut parts them, so cut where they share least.
                    stop = min(reversed(cuts), key=shared.__getitem__, default=stop)
                    break
                stop += 1
            parts.append(self.take(np.arange(start, stop)))
            start = stop
        return parts


@dataclass
class _Edge:
    """Of a radix tree. `ending` are the sequences that end with its last token."""

    tokens: np.ndarray
    children: dict[int, "_Edge"] = field(default_factory=dict)
    ending: list[int] = field(default_factory=list)

    def insert(self, rest: np.ndarray) -> "_Edge":
        """Returns the edge at which these further tokens end."""
        edge = self
        while len(rest):
            if (first := int(rest[0])) not in edge.children:
                return edge.children.setdefault(first, _Edge(rest.copy()))
            edge = edge.children[first]
            common = shared_length(edge.tokens, rest)
            if common < len(edge.tokens):
                lower = _Edge(edge.tokens[common:], edge.children, edge.ending)
                edge.tokens, edge.children, edge.ending = edge.tokens[:common], {int(lower.tokens[0]): lower}, []
            rest = rest[common:]
        return edge
