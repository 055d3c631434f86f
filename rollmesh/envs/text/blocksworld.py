"""Blocksworld: restack numbered blocks, one at a time, until they match a goal."""

import random
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rollmesh.config.schema import Count, Integer
from rollmesh.envs.text.puzzles import GameSettings, HeldOut, draw_puzzle
from rollmesh.errors import InputError
from rollmesh.harness.rules import Rules
from rollmesh.types import FIRST_EVAL_SEED, Observation, Outcome

Supports = tuple[int, ...]
"""What block 1, block 2, ... stands on; 0 is the table."""

_UNREADABLE, _MOVE, _GOAL = -5.0, -1.0, 10.0
_ATTEMPTS = 2_000
_ACTION = re.compile(r"(?:move )?(?:block )?(\d{1,9}) (?:(?:on)?to |on )?(?:block |the )?(\d{1,9}|#|table)")


class BlocksworldSettings(GameSettings):
    num_blocks: Annotated[Integer, Field(ge=2, le=9)] = 3
    """The number of blocks."""
    render_mode: Literal["text", "1d", "2d_sparse", "2d_compact"] = "text"
    """`text` is sentences, `1d` a list of supports, `2d_sparse` boxes and `2d_compact` digits."""
    max_steps: Count = 100
    """Actions after which the game ends."""
    held_out: HeldOut = 0.2
    """The share of puzzles that a hash assigns to evaluation. With 0, both sides draw from all."""


class Blocksworld(Rules):
    agent_defaults: ClassVar[Mapping[str, Any]] = {
        "system_prompt": "You solve puzzles carefully.",
        "prompt": "Restack the blocks until they match the goal. The action (move X to Y) puts block X on block Y, or "
        "on the table if Y is 0. Neither block may have another on top of it.",
        "max_turns": 11,
        "max_actions_per_turn": 5,
        "max_actions_all_turns": 20,
    }
    counts_invalid = True
    acts_at_once = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.settings = BlocksworldSettings.of(config)

    def check(self) -> None:
        self.start(0)
        self.start(FIRST_EVAL_SEED)

    def start(self, seed: int) -> Observation:
        count = self.settings.num_blocks

        def draw(rng: random.Random, suits: Callable[[object], bool]) -> tuple[Supports, Supports] | None:
            start, goal = _stacked(count, rng), _stacked(count, rng)
            return (start, goal) if start != goal and suits((start, goal)) else None

        if not (puzzle := draw_puzzle(seed, self.settings.held_out, _ATTEMPTS, draw)):
            raise InputError(f"{count} blocks make too few puzzles for both training and evaluation; set held_out to 0")
        (self._state, self._goal), self._steps = puzzle, 0
        return self._shown()

    def act(self, action: str) -> Outcome:
        self._steps += 1
        out_of_steps = self._steps >= self.settings.max_steps
        if not (match := _ACTION.fullmatch(" ".join(re.sub(r"[()\[\],.]", " ", action.lower()).split()))):
            return Outcome(self._shown(), _UNREADABLE, out_of_steps, valid=False)
        block, onto = int(match[1]), int(match[2]) if match[2].isdigit() else 0
        clear = set(range(1, len(self._state) + 1)) - set(self._state)
        if block not in clear or onto not in clear - {block} | {0}:
            return Outcome(self._shown(), _MOVE, out_of_steps, valid=False)
        self._state = (*self._state[: block - 1], onto, *self._state[block:])
        won = self._state == self._goal
        return Outcome(self._shown(), _GOAL if won else _MOVE, won or out_of_steps, won)

    def instructions(self) -> str:
        return _RENDERERS[self.settings.render_mode][1]

    def _shown(self) -> Observation:
        mode = self.settings.render_mode
        render, gap = _RENDERERS[mode][0], " " if mode == "text" else "\n"
        return Observation(f"Current state:{gap}{render(self._state)}\nGoal state:{gap}{render(self._goal)}")


def _stacked(count: int, rng: random.Random) -> Supports:
    supports, below = [0] * count, 0
    for block in rng.sample(range(1, count + 1), count):
        supports[block - 1], below = rng.choice((0, below)), block
    return tuple(supports)


def _levels(supports: Supports) -> list[list[int]]:
    """From the top down, the block at that height of each tower, or 0."""
    above = {support: block for block, support in enumerate(supports, 1) if support}
    levels = [[block for block, support in enumerate(supports, 1) if not support]]
    while any(level := [above.get(block, 0) for block in levels[0]]):
        levels.insert(0, level)
    return levels


def _sentences(supports: Supports) -> str:
    places = [f"top of Block {support}" if support else "the table" for support in supports]
    return " ".join(f"Block {block} is on {place}." for block, place in enumerate(places, 1))


def _boxes(supports: Supports) -> str:
    return "\n".join(
        " ".join(part.format(block) if block else "   " for block in level).rstrip()
        for level in _levels(supports)
        for part in (" _ ", "|{}|", " ¯ ")
    )


def _digits(supports: Supports) -> str:
    return "\n".join("".join(str(block or "_") for block in level) for level in _levels(supports))


_RENDERERS: dict[str, tuple[Callable[[Supports], str], str]] = {
    "text": (_sentences, ""),
    "1d": (lambda supports: str(list(supports)), "A list gives what block 1, block 2, ... stands on; 0 is the table."),
    "2d_sparse": (_boxes, "The towers are drawn from the side."),
    "2d_compact": (_digits, "Each column is a tower, seen from the side; _ is air."),
}
