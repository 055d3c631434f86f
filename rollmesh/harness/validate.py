"""Checks what an environment returns, and turns it into plain values."""

import inspect
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rollmesh.errors import EnvFault
from rollmesh.harness.messages import from_messages
from rollmesh.types import Observation, Outcome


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
    flags = bool(value.done), bool(value.success), bool(value.valid)
    if not isinstance(value.components, Mapping):
        raise EnvFault(f"components should map names to numbers, and is {value.components!r:.80}")
    components = {str(name): _finite(f"component {name},", number) for name, number in value.components.items()}
    return Outcome(observation, reward, *flags, info=plain(value.info or {}), penalty=penalty, components=components)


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
