"""What an agent can do on a desktop."""

from dataclasses import dataclass
from enum import StrEnum


class Verb(StrEnum):
    CLICK = "CLICK"
    DOUBLE_CLICK = "DOUBLE_CLICK"
    RIGHT_CLICK = "RIGHT_CLICK"
    TYPE = "TYPE"
    KEY = "KEY"
    SCROLL = "SCROLL"
    DRAG = "DRAG"
    WAIT = "WAIT"
    DONE = "DONE"
    FAIL = "FAIL"


@dataclass(frozen=True)
class Action:
    """`points` are pixels on the screen. `notches` of the wheel count upwards."""

    verb: Verb
    points: tuple[tuple[int, int], ...] = ()
    text: str = ""
    keys: tuple[str, ...] = ()
    notches: int = 0


class InvalidAction(ValueError):
    """A reply that is no action. The message is written for the agent."""
