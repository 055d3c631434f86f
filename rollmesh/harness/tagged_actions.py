"""The agent layer: prompts, tagged answers and limits, around an environment that takes one action a step."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

from rollmesh.config.compat.grl import AgentConfig, agent_config, env_config
from rollmesh.config.compat.grl_entry import AGENT_KEY
from rollmesh.harness.answer_tags import actions_in, prefill
from rollmesh.harness.env import Check, Env
from rollmesh.harness.rules import Rules
from rollmesh.harness.validate import as_observation, as_outcome, awaited
from rollmesh.types import Observation, Outcome, Transcript


def with_agent(inner: type[Env]) -> type[Env]:
    return inner if issubclass(inner, Agent) else type(inner.__name__, (Agent,), {"inner": inner})


class Agent(Env):
    """`env` is the instance of `inner` that it plays."""

    inner: ClassVar[type[Env]]
    truncates = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.agent = self._settings(config)
        self.env = self.inner(env_config(config))
        if isinstance(self.env, Rules):
            self.env.action_budget = self.agent.action_budget
        self._turns = 0
        self._state = Observation("")
        self._actions_left = self.agent.max_actions_all_turns

    async def reset(self, seed: int) -> Observation:
        self._turns, self._actions_left = 0, self.agent.max_actions_all_turns
        self.env.training_progress = self.training_progress
        self._state = as_observation(await awaited(self.env.reset(seed)))
        return self._shown(self.agent.prompt, *([] if self.agent.use_custom_prompt else self._instructions()))

    async def step(self, reply: str) -> Outcome:
        self._turns += 1
        actions = actions_in(reply, self.agent, self._splits)
        last, reward, valid, taken, effective = Outcome(self._state), 0.0, bool(actions), [], False
        passed_on = 0.0
        components: Counter[str] = Counter()
        for action in actions:
            last = as_outcome(await awaited(self.env.step(action)))
            reward, passed_on = reward + last.reward, passed_on + last.penalty
            components.update(last.components)
            valid &= last.valid
            if last.valid:
                taken.append(action)
                effective |= bool(last.info.get("action_is_effective", last.observation != self._state))
            if last.valid or (isinstance(self.env, Rules) and self.env.counts_invalid):
                self._actions_left = self._actions_left and self._actions_left - 1
            if last.observation.text or last.observation.images:
                self._state = last.observation
            if last.done or self._actions_left == 0:
                break
        penalty = 0.0 if valid else self.agent.format_penalty
        reward += penalty
        done = last.done or self._actions_left == 0 or self._out_of_turns
        info = {**last.info, "actions": taken, "action_is_valid": valid, "action_is_effective": effective}
        earned = "" if self.agent.use_custom_prompt else f"Reward: {round(reward, 9) + 0:g}"
        shown = self._shown(earned, asking=not done)
        return Outcome(shown, reward, done, last.success, valid, info, penalty + passed_on, dict(components))

    @property
    def _splits(self) -> bool:
        return not isinstance(self.env, Rules) or self.env.splits_answer

    @property
    def _out_of_turns(self) -> bool:
        """A mere default is left to whoever runs the episode, whose task may allow more turns."""
        return "max_turns" in (self.config.get(AGENT_KEY) or {}) and self._turns >= self.agent.max_turns

    def _instructions(self) -> list[str]:
        lines = [self.env.instructions()] if isinstance(self.env, Rules) else []
        if self._splits and (most := self.agent.max_actions_per_turn) > 1:
            lines.append(f"An answer holds up to {most} actions, separated by {self.agent.action_separator}")
        return lines

    def _shown(self, *lines: str, asking: bool = True) -> Observation:
        state, agent = self._state, self.agent
        self._state = replace(state, earlier=())  # messages before it are shown once
        if agent.use_custom_prompt:
            lines += (state.text,)
        elif not asking:
            lines += ("State:", state.text)
        else:
            thoughts = "<think>your thoughts</think>" * agent.enable_think
            left = f"You have {self._actions_left} actions left. " if self._actions_left else ""
            form = f"Reply as {thoughts}<answer>your answer</answer> and nothing else, in {agent.max_tokens} tokens."
            lines += (f"Turn {self._turns + 1}:", "State:", state.text, left + form)
        # GiGPO should see one state, whatever turn and reward stand around it.
        key = state.text if state.state_key is None and not state.images else state.state_key
        return replace(state, text="\n".join(filter(None, lines)), state_key=key)

    async def finish(self) -> Outcome | None:
        return await awaited(self.env.finish())

    async def score_group(self, seed: int, episodes: Sequence[Transcript]) -> Sequence[Outcome | None]:
        self.env.training_progress = self.training_progress
        return await awaited(self.env.score_group(seed, episodes))

    def scores_groups(self) -> bool:
        return self.env.scores_groups()

    async def close(self) -> None:
        await awaited(self.env.close())

    def system_prompt(self) -> str | None:
        return self.env.system_prompt() if self.agent.system_prompt is None else self.agent.system_prompt

    def reply_prefix(self) -> str:
        return prefill(self.agent)

    def tools(self) -> Sequence[Mapping[str, Any]] | None:
        return self.env.tools()

    @classmethod
    def _settings(cls, config: Mapping[str, Any]) -> AgentConfig:
        defaults = dict(cls.inner.agent_defaults) if issubclass(cls.inner, Rules) else {}
        if (limit := cls.inner.turn_limit(env_config(config))) is not None:
            defaults["max_turns"] = limit
        return agent_config(config, defaults)

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int | None:
        # Every run asks this first, so a bad config is refused before anything heavy starts.
        cls._settings(config)
        if issubclass(cls.inner, Rules):
            cast(Rules, cls(config).env).check()
        return cls.inner.size(env_config(config))

    @classmethod
    def evaluation_size(cls, config: Mapping[str, Any]) -> int | None:
        return cls.inner.evaluation_size(env_config(config))

    @classmethod
    def row_prompts(cls, config: Mapping[str, Any]) -> Iterable[str] | None:
        return cls.inner.row_prompts(env_config(config))

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> Iterable[str] | None:
        return cls.inner.row_ids(env_config(config))

    @classmethod
    def data_files(cls, config: Mapping[str, Any]) -> Sequence[Path]:
        return cls.inner.data_files(env_config(config))

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int | None:
        return cls._settings(config).max_turns

    @classmethod
    def least_timeouts(cls, config: Mapping[str, Any]) -> Mapping[str, float]:
        return cls.inner.least_timeouts(env_config(config))

    @classmethod
    def machines(cls, config: Mapping[str, Any]) -> Sequence[str | Mapping[str, Any]]:
        return cls.inner.machines(env_config(config))

    @classmethod
    def identify(cls, configs: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]] | None:
        return cls.inner.identify([env_config(config) for config in configs])

    @classmethod
    async def probe(cls, config: Mapping[str, Any]) -> bool | None:
        return await awaited(cls.inner.probe(env_config(config)))

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        return await awaited(cls.inner.checks(env_config(config)))
