"""Checks what an environment returns, and turns it into plain values."""

import inspect
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollmesh.errors import EnvFault
from rollmesh.types import Observation, Outcome


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def as_observation(value: Any) -> Observation:
    if isinstance(value, str):
        return Observation(value)
    if not (isinstance(value, Observation) and isinstance(value.text, str)):
        raise EnvFault(f"expected an Observation that holds text, got {value!r:.80}")
    key = None if value.state_key is None else str(value.state_key)
    return Observation(str(value.text), tuple(value.images or ()), key, str(value.role), value.request)


def as_outcome(value: Any) -> Outcome:
    if not isinstance(value, Outcome):
        raise EnvFault(f"expected an Outcome, got {value!r:.80}")
    reward, penalty = _finite("reward", value.reward), _finite("penalty", value.penalty)
    observation = as_observation("" if value.observation is None else value.observation)
    flags = bool(value.done), bool(value.success), bool(value.valid)
    return Outcome(observation, reward, *flags, info=plain(value.info or {}), penalty=penalty)


def _finite(name: str, number: Any) -> float:
    with suppress(TypeError, OverflowError):
        if math.isfinite(number):
            return float(number)
    raise EnvFault(f"the {name} {number!r:.80} is not a finite number")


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
