"""The default task: follow the light through a chain of forks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from rollmesh.harness.env import Env
from rollmesh.harness.settings import EnvSettings
from rollmesh.types import Observation, Outcome

COMPASS = ("north", "east", "south", "west")
OPPOSITE = dict(zip(COMPASS, COMPASS[2:] + COMPASS[:2], strict=True))


class Settings(EnvSettings):
    length: int = Field(default=3, ge=1, le=8)
    """The number of rooms. With 3 there are 432 mazes, and no fixed sequence of moves solves more than 1 in 36."""
    """Rooms between the start and the exit."""
    blank: bool = False
    """Hides the description of each room, as a control."""
    """Describe nothing. This is the control: whatever a policy still gains, it gains without looking."""


@dataclass(frozen=True)
class Room:
    light: str
    pit: str


def _rooms(row: int, length: int) -> list[Room]:
    """Read a row index as one choice of doors per room, so that no two rows look the same from inside."""
    rooms: list[Room] = []
    for _ in range(length):
        walls = [wall for wall in COMPASS if not rooms or wall != OPPOSITE[rooms[-1].light]]
        doors = []
        for _ in range(2):
            row, choice = divmod(row, len(walls))
            doors.append(walls.pop(choice))
        rooms.append(Room(*doors))
    return rooms


class Maze(Env):
    """Each room has two ways ahead: light leads on, and a pit costs the turn. Leaving a room pays 1/length."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)
        self.ahead: list[Room] = []

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int:
        return 12 * 6 ** (Settings.of(config).length - 1)

    def system_prompt(self) -> str:
        return "Escape the maze."

    async def reset(self, seed: int) -> Observation:
        self.ahead = _rooms(seed, self.settings.length)
        return self._look()

    async def step(self, reply: str) -> Outcome:
        named = set(re.findall(r"[a-z]+", reply.lower())) & set(COMPASS)
        if named != {self.ahead[0].light}:
            return Outcome(self._look(), valid=len(named) == 1)
        self.ahead.pop(0)
        out = not self.ahead
        seen = Observation("You are out.") if out else self._look()
        return Outcome(seen, reward=1 / self.settings.length, done=out, success=out)

    def _look(self) -> Observation:
        if self.settings.blank:
            return Observation("Which way?")
        room = self.ahead[0]
        return Observation(f"Light to the {room.light}, a pit to the {room.pit}.")
