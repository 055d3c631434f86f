"""The contexts of a conversation's calls, in memory that is linear in its turns."""

from collections.abc import Iterable, Iterator, Sequence
from functools import total_ordering
from typing import Any, NamedTuple

import numpy as np

from rollmesh.types import Call


class _Link(NamedTuple):
    """A sequence: the first `shared` ids of the one numbered `parent`, and then its `own`."""

    parent: int | None
    shared: int
    own: np.ndarray


@total_ordering
class Context(Sequence[int]):
    """Stands for a tuple of ids, and spells it out only on demand. A conversation's contexts share their `links`."""

    __slots__ = "_length", "_links", "_number"

    def __init__(self, links: Sequence[_Link], number: int, length: int) -> None:
        self._links, self._number, self._length = links, number, length

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pieces, length = [], self._length
        number: int | None = self._number
        while number is not None:
            number, shared, own = self._links[number]
            pieces.append(own[: max(length - shared, 0)])
            length = min(length, shared)
        return np.concatenate(pieces[::-1], dtype=dtype)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(np.asarray(self).tolist())

    def __getitem__(self, place: Any) -> Any:
        return tuple(self)[place]

    def __add__(self, other: Sequence[int]) -> tuple[int, ...]:
        return (*self, *other)

    def __radd__(self, other: Sequence[int]) -> tuple[int, ...]:
        return (*other, *self)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other

    def __lt__(self, other: Any) -> bool:
        return tuple(self) < other

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


def linked_contexts(calls: Sequence[Call]) -> list[Sequence[int]]:
    """The context of each call of an episode, exactly as the sampler received it."""
    if len(calls) == 1:
        return [calls[0].prompt]
    links = [_Link(call.parent, call.shared, np.array(call.prompt + call.reply, np.int32)) for call in calls]
    return [Context(links, number, call.shared + len(call.prompt)) for number, call in enumerate(calls)]


def compacted(sequences: Iterable[Sequence[int]]) -> list[Context]:
    """Each keeps only what it does not share with the one before."""
    links: list[_Link] = []
    before = np.zeros(0, np.int64)
    for sequence in sequences:
        ids = np.asarray(sequence, np.int64)
        shared = shared_length(before, ids)
        parent = len(links) - 1 if shared else None
        while parent is not None and links[parent].shared >= shared:  # so that chains stay as short as a conversation
            parent = links[parent].parent
        links.append(_Link(parent, shared, ids[shared:].copy()))
        before = ids
    return [Context(links, number, link.shared + len(link.own)) for number, link in enumerate(links)]


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
