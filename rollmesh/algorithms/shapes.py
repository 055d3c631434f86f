"""Reads what an advantage function returned, in whichever of the allowed shapes it came."""

import itertools
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Real
from typing import Any

from rollmesh.algorithms.advantage import Advantage
from rollmesh.errors import InputError
from rollmesh.types import Group

ByEpisode = list[list[float | Advantage]]
"""For each episode of the batch, a value for each of its turns."""


def as_lists(result: Any) -> Any:
    """Arrays, tensors, tuples and generators become lists, at any depth."""
    if hasattr(result, "tolist"):
        result = result.tolist()
    if isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | Set):
        return [as_lists(part) for part in result]
    return result


def by_episode(result: Any, groups: Sequence[Group], title: str) -> ByEpisode:
    """`result` has been through `as_lists`. `title` names the function in messages."""
    sizes = [len(group.episodes) for group in groups]
    turns = [len(episode.calls) for group in groups for episode in group.episodes]
    readings = _from_groups(result, sizes, turns), _from_episodes(result, turns), _from_turns(result, turns)
    fitting = [reading for reading in readings if reading is not None]
    if not fitting:
        length = f" (length {len(result)})" if isinstance(result, list) else ""
        raise InputError(
            f"{title} returned {reprlib.repr(result)}{length} for {len(sizes)} groups with {len(turns)} episodes and "
            f"{sum(turns)} turns. It should return a list for each group, which holds for each episode a number, or a "
            "list with a number for each turn"
        )
    for number, values in enumerate(fitting[0]):
        for value in values:
            if not isinstance(value, Advantage) and not math.isfinite(value):
                raise InputError(
                    f"{title} returned {value} for episode {number} of the batch. An advantage must be finite, also "
                    "in a group whose episodes scored alike"
                )
    if any(reading != fitting[0] for reading in fitting):
        raise InputError(
            f"{title} returned {len(result)} numbers, which could be one for each episode or one for each turn. "
            "Return a list for each group"
        )
    return fitting[0]


def _from_groups(result: Any, sizes: list[int], turns: list[int]) -> ByEpisode | None:
    if not (_is_list(result, len(sizes)) and all(map(_is_list, result, sizes))):
        return None
    return _from_episodes([entry for group in result for entry in group], turns)


def _from_episodes(result: Any, turns: list[int]) -> ByEpisode | None:
    if not _is_list(result, len(turns)):
        return None
    found = [[entry] * count if _is_value(entry) else entry for entry, count in zip(result, turns, strict=True)]
    return found if all(map(_are_values, found, turns)) else None


def _from_turns(result: Any, turns: list[int]) -> ByEpisode | None:
    if not _are_values(result, sum(turns)):
        return None
    return [result[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(turns)])]


def _is_list(result: Any, length: int) -> bool:
    return isinstance(result, list) and len(result) == length


def _is_value(result: Any) -> bool:
    return isinstance(result, Real | Advantage)


def _are_values(result: Any, length: int) -> bool:
    return _is_list(result, length) and all(map(_is_value, result))
