"""A small Tetris without gravity or rotation, in which the first full row wins."""

import random
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rollmesh.config.schema import Integer, Name
from rollmesh.envs.text.puzzles import GridSettings
from rollmesh.harness.rules import Rules
from rollmesh.types import Observation, Outcome

Cells = frozenset[tuple[int, int]]
"""Rows and columns. Row 0 is the top one, and a tall piece starts partly above it."""

Side = Annotated[Integer, Field(ge=2, le=64)]

_SHAPES = {1: [(1, 1)], 2: [(2, 1), (1, 2)], 3: [(2, 1), (1, 2), (2, 2)]}  # height and width, by box_type
_SHIFTS = {0: (0, -1), 1: (0, 1), 2: (1, 0)}
_DOWN = 2
_MOVE, _ROW = -0.1, 10.0


class TetrisSettings(GridSettings):
    dim_x: Side = 4
    """The number of columns."""
    dim_y: Side = 4
    """The number of rows."""
    box_type: Annotated[Integer, Field(ge=1, le=3)] = 1
    """1 deals single cells, 2 dominoes, and 3 dominoes and squares. With dominoes, some deals cannot be won."""
    render_mode: Literal["text"] = "text"
    """The board is always shown as text."""
    grid_lookup: dict[int, Name] = Field(dict(enumerate("_#X")))
    """Symbols by number: empty, settled, piece."""
    grid_vocab: dict[str, str] = Field({"_": "empty", "#": "settled", "X": "your piece"})
    """The legend in the prompt. By default it follows the symbols."""
    action_lookup: dict[int, Name] = Field({0: "Left", 1: "Right", 2: "Down"})
    """The names of the actions, by number."""


class Tetris(Rules):
    agent_defaults: ClassVar[Mapping[str, Any]] = {
        "system_prompt": "You solve puzzles carefully.",
        "prompt": "Play Tetris: fill one row completely. Your piece moves one cell for each action, and never by "
        "itself. It settles as soon as it cannot fall, and the next appears at the top. Settling in the top row loses.",
        "max_turns": 11,
        "max_actions_per_turn": 5,
        "max_actions_all_turns": 40,
    }
    acts_at_once = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.settings = TetrisSettings.of(config)

    def start(self, seed: int) -> Observation:
        self._rng, self._steps = random.Random(seed), 0
        self._dealt = dict.fromkeys(_SHAPES[self.settings.box_type], 0)
        self._settled: Cells = frozenset()
        self._piece = self._deal()
        return self._shown()

    def act(self, action: str) -> Outcome:
        if (key := self.settings.action(action)) is None:
            return Outcome(self._shown(), valid=False)
        self._steps += 1
        self._piece = self._moved(key) or self._piece
        rows, over = 0, False
        if not self._moved(_DOWN):
            rows = self._settle()
            over = bool(rows) or any(row == 0 for row, _ in self._settled)
            self._piece = frozenset() if over else self._deal()
        return Outcome(self._shown(), _MOVE + _ROW * rows, over or self._steps >= self.settings.max_steps, bool(rows))

    def instructions(self) -> str:
        return f"{self.settings.legend()}\n{self.settings.action_list()}".strip()

    def _deal(self) -> Cells:
        """A shape grows likelier the further it lags behind the commonest."""
        weights = [5 + max(self._dealt.values()) - count for count in self._dealt.values()]
        height, width = self._rng.choices(list(self._dealt), weights)[0]
        self._dealt[height, width] += 1
        left = self._rng.randint(0, self.settings.dim_x - width)
        return frozenset((-up, left + across) for up in range(height) for across in range(width))

    def _moved(self, key: int) -> Cells | None:
        down, across = _SHIFTS[key]
        piece = frozenset((row + down, column + across) for row, column in self._piece)
        inside = all(row < self.settings.dim_y and 0 <= column < self.settings.dim_x for row, column in piece)
        return piece if inside and not piece & self._settled else None

    def _settle(self) -> int:
        """Returns the number of rows cleared."""
        cells, columns = self._settled | self._piece, range(self.settings.dim_x)
        full = [row for row in range(self.settings.dim_y) if all((row, column) in cells for column in columns)]
        kept = ((row, column) for row, column in cells if row not in full)
        self._settled = frozenset((row + sum(row < gone for gone in full), column) for row, column in kept)
        return len(full)

    def _shown(self) -> Observation:
        settings, symbols = self.settings, self.settings.symbols
        kinds = dict.fromkeys(self._settled, 1) | dict.fromkeys(self._piece, 2)
        rows = [[kinds.get((row, column), 0) for column in range(settings.dim_x)] for row in range(settings.dim_y)]
        return Observation("\n".join("".join(symbols[kind] for kind in row) for row in rows))
