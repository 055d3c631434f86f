"""Puts Gymnasium's observations into words and pictures, and reads replies as its actions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, spaces

from rollmesh.errors import InputError
from rollmesh.replies.reader import after_thoughts
from rollmesh.types import Observation

_ACTIONS = {  # Gymnasium gives these only in its documentation
    "Blackjack": "stick hit",
    "CliffWalking": "up right down left",
    "FrozenLake": "left down right up",
    "Taxi": "south north east west pickup dropoff",
}
_HIGHLIGHT = re.compile(r"\x1b\[4\d(?:;\d+)*m(.*?)\x1b\[0m")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MOST_NUMBERS = 4096


def shown(value: Any) -> Observation:
    """A mapping becomes a line for each key, and an array of height, width and colours a picture."""
    if isinstance(value, Mapping):
        parts = {key: shown(item) for key, item in value.items()}
        text = "\n".join(f"{key}: {part.text}" for key, part in parts.items() if part.text)
        return Observation(text, [image for part in parts.values() for image in part.images])
    if isinstance(value, tuple | list):
        items = list(map(shown, value))
        text = ", ".join(item.text for item in items if item.text)
        return Observation(text, [image for item in items for image in item.images])
    if not isinstance(value, np.ndarray):
        return Observation(f"{value:.4g}" if isinstance(value, float | np.floating) else str(value))
    if (
        value.dtype == np.uint8
        and value.ndim > 1
        and value.shape[2:] in ((), (1,), (3,), (4,))
        and min(value.shape[:2]) > 15
    ):
        return Observation("", [value[..., 0] if value.shape[2:] == (1,) else value])
    if value.size > _MOST_NUMBERS:
        raise InputError(
            f"an observation of the shape {value.shape} is no picture, and too large as text; set describe"
        )
    return Observation(np.array2string(value, 10**6, 3, True, ", ", threshold=_MOST_NUMBERS))


def without_colours(drawing: str) -> str:
    """A terminal's drawing marks the agent by its background alone, so that place gets brackets."""
    return _COLOUR.sub("", _HIGHLIGHT.sub(r"[\1]", drawing)).strip("\n")


class Actions:
    """`names` are those of a discrete space's actions. Without any, the reply itself is the action."""

    def __init__(self, env: Env[Any, Any], given: Sequence[str]) -> None:
        space = self._space = env.action_space
        if isinstance(space, spaces.Discrete):
            self.names = list(given or _known_names(env) or map(str, range(space.start, space.start + space.n)))
            if len({name.lower() for name in self.names}) != space.n or len(self.names) != space.n:
                raise InputError(f"actions should list {space.n} different names, one for each action")
        elif isinstance(space, spaces.Text) and not given:
            self.names = []
        else:
            what = "actions is for a discrete space" if given else "rollmesh plays discrete and text actions"
            raise InputError(f"{what}, and this environment's are {space}; register a wrapper that converts them")

    def read(self, reply: str) -> Any:
        """None, unless it names exactly one action."""
        if not isinstance(self._space, spaces.Discrete):
            return reply.strip() if reply.strip() in self._space else None
        numbers = {name.lower(): number for number, name in enumerate(self.names, int(self._space.start))}
        longest_first = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
        named = set(re.findall(rf"(?<![\w-])(?:{longest_first})(?!\w)", after_thoughts(reply).lower()))
        return numbers[named.pop()] if len(named) == 1 else None


def _known_names(env: Env[Any, Any]) -> Sequence[str]:
    """Atari games and Minigrid can say them. A wrapper may have changed the actions since."""
    inner: Any = env.unwrapped
    if env.action_space != inner.action_space:
        return ()
    if hasattr(inner, "get_action_meanings"):
        return inner.get_action_meanings()
    if members := getattr(getattr(inner, "actions", None), "__members__", None):
        return list(members)
    return _ACTIONS.get(type(inner).__name__.removesuffix("Env"), "").split()
