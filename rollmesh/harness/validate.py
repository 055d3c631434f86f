"""Checks what an environment returns, and turns it into plain values."""

import inspect
import itertools
import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rollmesh.errors import EnvFault
from rollmesh.harness.messages import from_messages
from rollmesh.types import Observation, Outcome

INFO_VALUES, INFO_CHARACTERS, INFO_DEPTH = 10_000, 1_000_000, 32
"""The most that one outcome's `info` keeps."""
MOST_COMPONENTS = 1000


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def as_observation(value: Any) -> Observation:
    if isinstance(value, str):
        return Observation(value)
    if isinstance(value, list):
        return as_observation(from_messages(value))
    if not (isinstance(value, Observation) and isinstance(value.text, str)):
        raise EnvFault(f"expected an Observation that holds text, got {value!r:.80}")
    key = None if value.state_key is None else str(value.state_key)
    earlier = tuple(
        replace(message, earlier=()) for group in value.earlier for message in as_observation(group).messages
    )
    return Observation(str(value.text), tuple(value.images or ()), key, str(value.role), value.request, earlier)


def as_outcome(value: Any) -> Outcome:
    if not isinstance(value, Outcome):
        raise EnvFault(f"expected an Outcome, got {value!r:.80}")
    reward, penalty = _finite("reward", value.reward), _finite("penalty", value.penalty)
    observation = as_observation("" if value.observation is None else value.observation)
    flags = _flag("done", value.done), _flag("success", value.success), _flag("valid", value.valid)
    if not isinstance(value.components, Mapping):
        raise EnvFault(f"components should map names to numbers, and is {value.components!r:.80}")
    if len(value.components) > MOST_COMPONENTS:
        raise EnvFault(f"an outcome has {len(value.components):,} components, and may have {MOST_COMPONENTS:,}")
    components = {str(name): _finite(f"component {name},", number) for name, number in value.components.items()}
    return Outcome(observation, reward, *flags, info=_as_info(value.info), penalty=penalty, components=components)


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, str) and value.strip().lower() in ("false", "no", "0"):
        raise EnvFault(f"{name} is the text {value!r}, which Python takes for true; give True or False")
    return bool(value)


def _as_info(value: Any) -> dict[str, Any]:
    """What is no mapping is kept under the key `info`."""
    if value is None:
        return {}
    return _Bounded().mapping(value if isinstance(value, Mapping) else {"info": value}, INFO_DEPTH)


def bounded(value: Any) -> Any:
    """`plain`, with a note in place of each part that goes beyond the limits on `info`."""
    return _Bounded().copy(value, INFO_DEPTH)


class _Bounded:
    """Sizes are looked at before contents, so a huge value costs no more than a small one."""

    def __init__(self) -> None:
        self._values, self._characters = INFO_VALUES, INFO_CHARACTERS

    def mapping(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        entries = list(itertools.islice(value.items(), self._values))
        self._values -= len(entries)
        kept = {str(key)[:1000]: self.copy(item, depth - 1) for key, item in entries}
        return kept if len(entries) == len(value) else kept | {"(left out)": len(value) - len(entries)}

    def copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            kept = str(value[: self._characters])
            self._characters -= len(kept)
            return kept if len(kept) == len(value) else f"{kept}(left out: {len(value) - len(kept):,} characters)"
        if shape := tuple(value.shape) if hasattr(value, "tolist") and hasattr(value, "shape") else ():
            if math.prod(shape) > self._values:
                return f"(left out: an array of shape {shape})"
        elif isinstance(value, Collection) and not hasattr(value, "tolist"):
            most = self._characters if isinstance(value, bytes | bytearray) else self._values
            if len(value) > most or not depth:
                return f"(left out: a {type(value).__name__} of {len(value):,})"
        if hasattr(value, "tolist"):
            return self.copy(value.tolist(), depth)
        if isinstance(value, Mapping):
            return self.mapping(value, depth)
        if isinstance(value, list | tuple):
            self._values -= len(value)
            return [self.copy(item, depth - 1) for item in value]
        simple = plain(value)
        return self.copy(simple, depth) if isinstance(simple, str) else simple


def finite_number(value: Any) -> float | None:
    """Booleans, and NumPy's and torch's scalars, are numbers. Text is none, whatever it spells."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):
            return float(value)
    return None


def _finite(name: str, value: Any) -> float:
    if (number := finite_number(value)) is None:
        raise EnvFault(f"the {name} {value!r:.80} is not a finite number")
    return number


def plain(value: Any) -> Any:
    """A copy made of JSON's types, which any process can unpickle and the run folder can hold."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return str(value)
