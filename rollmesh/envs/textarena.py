"""TextArena's games for one player."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import Field

from rollmesh.config.explain import nearest
from rollmesh.config.schema import Name
from rollmesh.errors import InputError
from rollmesh.harness.env import Env
from rollmesh.harness.settings import EnvSettings, need_extra
from rollmesh.replies.reader import after_thoughts
from rollmesh.types import Observation, Outcome


class Settings(EnvSettings):
    id: Name
    """A game for one player, such as `GuessTheNumber-v0`."""
    kwargs: dict[str, Any] = Field(default={})
    """Further arguments for `textarena.make`."""


class TextArena(Env):
    """The game pays at its end, and 1 is a win. A reply without square brackets is put in a pair."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        need_extra("textarena", "textarena")
        self.settings = Settings.of(config)

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> None:
        cls(config)._start(0)  # so that a wrong id is refused before anything heavy starts

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int | None:
        """A game lets each move be tried twice, and some see their limit only in the turn after it."""
        game = cls(config)
        game._start(0)
        turns = game._game.state.max_turns
        return turns and 2 * (turns + 2)

    async def reset(self, seed: int) -> Observation:
        return self._start(seed)

    async def step(self, reply: str) -> Outcome:
        move, state = after_thoughts(reply).strip(), self._game.state
        errors = getattr(state, "error_count", 0)
        with self._own_randomness():
            done, _ = self._game.step(move if "[" in move else f"[{move}]")
        valid = getattr(state, "error_count", 0) <= errors and not state.game_info[0].get("invalid_move")
        if not done:
            return Outcome(self._news(), valid=valid)
        rewards, info = self._game.close()
        reward = float(rewards[0])
        return Outcome(self._news(), reward, True, reward >= 1, valid, {"reason": info[0].get("reason")})

    def _start(self, seed: int) -> Observation:
        from textarena.envs.registration import ENV_REGISTRY, make

        name = self.settings.id
        if name not in ENV_REGISTRY:
            raise InputError(f"TextArena has no id {name!r}{nearest(name, ENV_REGISTRY)}")
        self._random = random.Random(seed).getstate()
        with self._own_randomness():
            game = make(name, **self.settings.kwargs)
            while hasattr(game, "is_wrapped_with"):  # its wrappers repeat the whole history in every observation
                game = game.env
            try:
                game.reset(num_players=1, seed=seed)
            except AssertionError as error:
                raise InputError(f"{name} cannot be played alone ({error}); choose a game for one player") from None
        self._game = game
        return self._news()

    def _news(self) -> Observation:
        _, messages = self._game.get_observation()
        return Observation("\n".join(text for _, text, kind in messages if kind.name != "PLAYER_ACTION"))

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Games draw from Python's shared generator, so episodes that take turns would change each other."""
        shared = random.getstate()
        random.setstate(self._random)
        try:
            yield
        finally:
            self._random = random.getstate()
            random.setstate(shared)
