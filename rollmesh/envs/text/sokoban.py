"""Sokoban: push every box onto a target."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import PIL.Image
import PIL.ImageDraw
from pydantic import Field

from rollmesh.config.schema import Count, Integer, Name
from rollmesh.envs.text.puzzles import GridSettings, HeldOut, draw_puzzle
from rollmesh.envs.text.sokoban_rooms import Room, try_room
from rollmesh.errors import InputError
from rollmesh.harness.rules import Rules
from rollmesh.types import FIRST_EVAL_SEED, Observation, Outcome

Side = Annotated[Integer, Field(ge=3, le=32)]

_MOVE, _ON_TARGET, _SOLVED = -0.1, 1.0, 10.0
_ATTEMPTS = 10_000
_TRIAL_ATTEMPTS = 500  # far fewer, so that settings which pass the trial fail for no seed later
_TILE = 32
_PICTURE_LEGEND = "Walls are dark, targets red frames, boxes brown squares (green on a target), and you the blue disc."


class SokobanSettings(GridSettings):
    dim_room: tuple[Side, Side] = (6, 6)
    """Rows and columns, with the outer wall."""
    num_boxes: Annotated[Count, Field(le=16)] = 1
    """The number of boxes."""
    search_depth: Count = 100
    """The most moves that a room needs."""
    held_out: HeldOut = 0.2
    """The share of puzzles that a hash assigns to evaluation. With 0, both sides draw from all."""
    render_mode: Literal["text", "rgb_array", "image"] = "text"
    """`rgb_array` and `image` both give a picture with 32 pixels a cell."""
    grid_lookup: dict[int, Name] = Field(dict(enumerate("#_O√XPS")))
    """Symbols by number: wall, floor, target, box on a target, box, player, player on a target."""
    grid_vocab: dict[str, str] = Field(
        {
            "#": "wall",
            "_": "floor",
            "O": "target",
            "√": "box on a target",
            "X": "box",
            "P": "you",
            "S": "you on a target",
        }
    )
    """The legend in the prompt. By default it follows the symbols."""
    action_lookup: dict[int, Name] = Field({1: "Up", 2: "Down", 3: "Left", 4: "Right"})
    """The names of the actions, by number."""


class Sokoban(Rules):
    agent_defaults: ClassVar[Mapping[str, Any]] = {
        "system_prompt": "You solve puzzles carefully.",
        "prompt": "Play Sokoban: get every box onto a target. Walking into a box pushes it one cell, unless a wall or "
        "another box is behind it. Boxes cannot be pulled.",
        "max_turns": 6,
        "max_actions_per_turn": 5,
        "max_actions_all_turns": 10,
    }
    acts_at_once = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.settings = SokobanSettings.of(config)

    def check(self) -> None:
        self._room(0, _TRIAL_ATTEMPTS)
        self._room(FIRST_EVAL_SEED, _TRIAL_ATTEMPTS)

    def start(self, seed: int) -> Observation:
        self.room, self._steps = self._room(seed, _ATTEMPTS), 0
        return self._shown()

    def act(self, action: str) -> Outcome:
        if (key := self.settings.action(action)) is None:
            return Outcome(self._shown(), valid=False)
        before, room = self.room, self.room.after(key)
        self.room, self._steps = room, self._steps + 1
        placed = len(room.boxes & room.targets) - len(before.boxes & room.targets)
        reward = _MOVE + _ON_TARGET * placed + _SOLVED * room.solved
        return Outcome(self._shown(), reward, room.solved or self._steps >= self.settings.max_steps, room.solved)

    def instructions(self) -> str:
        legend = self.settings.legend() if self.settings.render_mode == "text" else _PICTURE_LEGEND
        return f"{legend}\n{self.settings.action_list()}".strip()

    def _room(self, seed: int, attempts: int) -> Room:
        settings = self.settings
        moves = min(settings.search_depth, settings.max_steps, self.action_budget or settings.max_steps)
        draw = partial(try_room, settings.dim_room, settings.num_boxes, moves)
        if room := draw_puzzle(seed, settings.held_out, attempts, draw):
            return room
        wanted = f"room of dim_room {list(settings.dim_room)} with {settings.num_boxes} box(es)"
        if draw_puzzle(seed, 0, _TRIAL_ATTEMPTS // 10, draw) is not None and settings.held_out:
            raise InputError(f"it is too hard to find a {wanted} for both training and evaluation; set held_out to 0")
        raise InputError(
            f"found no {wanted} that {moves} moves solve; enlarge it, use fewer boxes, or allow more moves "
            "(search_depth, max_steps and the agent's limits on actions)"
        )

    def _shown(self) -> Observation:
        cells, symbols = self.room.cells(), self.settings.symbols
        text = "\n".join("".join(symbols[cell] for cell in row) for row in cells)
        if self.settings.render_mode == "text":
            return Observation(text)
        return Observation("<image>", [_picture(cells)], state_key=text)


def _picture(cells: list[list[int]]) -> PIL.Image.Image:
    picture = PIL.Image.new("RGB", (_TILE * len(cells[0]), _TILE * len(cells)), "ivory")
    pen = PIL.ImageDraw.Draw(picture)
    for row, line in enumerate(cells):
        for column, cell in enumerate(line):
            x, y = _TILE * column, _TILE * row
            whole, frame, inner = ((x + gap, y + gap, x + _TILE - 1 - gap, y + _TILE - 1 - gap) for gap in (0, 2, 7))
            pen.rectangle(whole, fill=None if cell else "#333333", outline="grey")
            if cell in (2, 3, 6):
                pen.rectangle(frame, outline="red", width=3)
            if cell in (3, 4):
                pen.rectangle(inner, fill="green" if cell == 3 else "peru")
            if cell in (5, 6):
                pen.ellipse(inner, fill="blue")
    return picture
