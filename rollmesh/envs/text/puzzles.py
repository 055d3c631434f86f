"""What the generated games share: their settings, and puzzles that are kept for evaluation."""

import hashlib
import random
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, model_validator

from rollmesh.config.compat.grl import AgentConfig
from rollmesh.config.compat.grl_entry import AGENT_KEY
from rollmesh.config.schema import Count, Name, Number
from rollmesh.errors import InputError
from rollmesh.harness.settings import EnvSettings
from rollmesh.types import FIRST_EVAL_SEED

HeldOut = Annotated[Number, Field(ge=0, lt=1)]
Puzzle = TypeVar("Puzzle")


class GameSettings(EnvSettings):
    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        for key in config:
            if key in AgentConfig.model_fields:
                raise InputError(f"unknown key {key}; did you mean {AGENT_KEY}.{key}?")
        return super().of(config)


class GridSettings(GameSettings):
    """A subclass gives the defaults of all three lookups, and so the cells and actions that there are."""

    grid_lookup: dict[int, Name]
    grid_vocab: dict[str, str]
    action_lookup: dict[int, Name]
    max_steps: Count = 100
    """Actions after which the game ends."""

    @model_validator(mode="after")
    def _known_keys(self) -> Self:
        for lookup in ("grid_lookup", "action_lookup"):
            known = self._default(lookup)
            if unknown := sorted(set(getattr(self, lookup)) - set(known)):
                raise ValueError(f"{lookup}: {unknown[0]} is not one of {', '.join(map(str, known))}")
        if len({name.strip().lower() for name in self.actions.values()}) < len(self.actions):
            raise ValueError("action_lookup: two actions have the same name")
        return self

    def _default(self, key: str) -> Any:
        return type(self).model_fields[key].default

    @property
    def symbols(self) -> dict[int, str]:
        return self._default("grid_lookup") | self.grid_lookup

    @property
    def actions(self) -> dict[int, str]:
        return self._default("action_lookup") | self.action_lookup

    def action(self, text: str) -> int | None:
        """The key of the action that has this name, in any case, or this number."""
        spellings = {str(key): key for key in self.actions}
        spellings |= {name.strip().lower(): key for key, name in self.actions.items()}
        return spellings.get(text.strip().lower())

    def legend(self) -> str:
        vocab = self.grid_vocab
        if "grid_vocab" not in self.model_fields_set:
            vocab = {self.symbols[cell].strip(): vocab[usual] for cell, usual in self._default("grid_lookup").items()}
        return "Symbols: " + ", ".join(f"{symbol} {meaning}" for symbol, meaning in vocab.items()) if vocab else ""

    def action_list(self) -> str:
        return f"Actions: {', '.join(self.actions.values())}"


def draw_puzzle(
    seed: int, held_out: float, attempts: int, draw: Callable[[random.Random, Callable[[object], bool]], Puzzle | None]
) -> Puzzle | None:
    """The first puzzle that `draw` gives. It is handed a test of whether a puzzle's key suits this seed.

    Seeds alone would not keep evaluation apart from training: where puzzles are few, many seeds give the same one. So
    a hash of the key puts each puzzle on one side for good, and the share `held_out` belongs to the evaluation seeds.
    """
    rng = random.Random(seed)

    def suits(key: object) -> bool:
        place = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest()) / 2**32
        return not held_out or (place < held_out) == (seed >= FIRST_EVAL_SEED)

    return next(filter(None, (draw(rng, suits) for _ in range(attempts))), None)
