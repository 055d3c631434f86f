"""An episode in a Gymnasium environment."""

import asyncio
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from rollmesh.config.explain import nearest
from rollmesh.config.schema import Name, Number
from rollmesh.errors import InputError
from rollmesh.harness.env import Env
from rollmesh.harness.settings import EnvSettings, Names, need_extra
from rollmesh.types import Observation, Outcome
from rollmesh.utils.functions import Function


class Settings(EnvSettings):
    id: Name
    """A registered id, such as `FrozenLake-v1`. With `package:id`, that package is imported first."""
    kwargs: dict[str, Any] = Field(default={})
    """Further arguments for `gymnasium.make`."""
    observe: Literal["auto", "observation", "ansi", "rgb_array"] = "auto"
    """What the model is shown: the observation, or a rendering in that mode. `auto` takes `ansi` where the observation
    is a bare number and the environment has that mode."""
    describe: Name | None = None
    """A `module:function` that takes `observation`, `info` or `env`, and returns text or an `Observation`."""
    actions: Names = Field(default=[])
    """A name for each discrete action, in order. The default is the environment's own names, or else the numbers."""
    success_return: Number | None = None
    """The sum of rewards from which an ended episode is a success. With null, `success` or `is_success` in the last
    `info` decides; or else, that it terminated with its first reward above 0 or reached its `reward_threshold`."""


class Gymnasium(Env):
    def __init__(self, config: Mapping[str, Any]) -> None:
        need_extra("gymnasium", "gymnasium")
        self.settings = Settings.of(config)
        self._describe = self.settings.describe and Function(self.settings.describe, "describe function")
        self._env: Any = None
        self._rewards: list[float] = []

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> None:
        """Every run asks this first, so a wrong id or space is refused before anything heavy starts."""
        trial = cls(config)
        if trial._describe:
            trial._describe.check(("observation", "info", "env"))
        with closing(trial._make()):
            trial._start(0)

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int | None:
        with closing(cls(config)._make()) as env:
            return env.spec.max_episode_steps

    def system_prompt(self) -> str | None:
        names = self._actions.names
        return f"Reply with one of these actions: {', '.join(names)}." if names else None

    async def reset(self, seed: int) -> Observation:
        await asyncio.to_thread(self._make)
        return await asyncio.to_thread(self._start, seed)

    async def step(self, reply: str) -> Outcome:
        if (action := self._actions.read(reply)) is None:
            seen = replace(self._seen, text=f"That is no valid action.\n{self._seen.text}")
            return Outcome(seen, valid=False)
        return await asyncio.to_thread(self._act, action)

    async def close(self) -> None:
        if self._env is not None:
            await asyncio.to_thread(self._env.close)

    def _make(self) -> Any:
        import gymnasium

        from rollmesh.envs.gymnasium.spaces import Actions

        settings = self.settings
        mode = settings.observe if settings.observe in ("ansi", "rgb_array") else None
        try:
            env = gymnasium.make(settings.id, **settings.kwargs)
        except gymnasium.error.NameNotFound:
            raise InputError(f"Gymnasium has no id {settings.id!r}{nearest(settings.id, gymnasium.registry)}") from None
        modes = env.metadata.get("render_modes", ())
        if settings.observe == "auto" and "ansi" in modes and not self._describe:
            mode = "ansi" if isinstance(env.observation_space, gymnasium.spaces.Discrete) else None
        if mode:
            env.close()
            if mode not in modes:
                raise InputError(
                    f"observe: {settings.id} has no render mode {mode}; it has {', '.join(modes) or 'none'}"
                )
            env = gymnasium.make(settings.id, **dict[str, Any](settings.kwargs, render_mode=mode))
        self._env, self._mode = env, mode
        self._actions = Actions(env, settings.actions)
        return env

    def _start(self, seed: int) -> Observation:
        return self._look(*self._env.reset(seed=seed))

    def _act(self, action: Any) -> Outcome:
        observation, reward, terminated, truncated, info = self._env.step(action)
        self._rewards.append(float(reward))
        done = bool(terminated or truncated)
        return Outcome(self._look(observation, info), float(reward), done, done and self._succeeded(terminated, info))

    def _succeeded(self, terminated: bool, info: Mapping[str, Any]) -> bool:
        """Where each step pays, as for balancing a pole, terminating is how an episode is lost."""
        *earlier, last = self._rewards
        if self.settings.success_return is not None:
            return sum(self._rewards) >= self.settings.success_return
        threshold = self._env.spec.reward_threshold
        reached = threshold is not None and sum(self._rewards) >= threshold
        won = terminated and last > 0 and max(earlier, default=0) <= 0
        return bool(info.get("success", info.get("is_success", won or reached)))

    def _look(self, observation: Any, info: Mapping[str, Any]) -> Observation:
        from rollmesh.envs.gymnasium.spaces import shown, without_colours

        if self._describe:
            seen = self._describe({"observation": observation, "info": info, "env": self._env})
        elif self._mode == "ansi":
            seen = without_colours(self._env.render())
        else:
            seen = self._env.render() if self._mode else observation
        self._seen = seen if isinstance(seen, Observation) else shown(seen)
        return self._seen
