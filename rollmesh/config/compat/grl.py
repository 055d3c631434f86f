"""The agent layer's settings, as GRL's `agent_config` spells them."""

from collections.abc import Mapping
from typing import Any

from rollmesh.config.compat.grl_entry import AGENT_KEY
from rollmesh.config.explain import validated
from rollmesh.config.schema import Config, Count, Name, Number, Section
from rollmesh.errors import InputError

_REPLY_TOKENS = 400


class AgentConfig(Section):
    system_prompt: str | None = None
    """Replaces the environment's system prompt."""
    prompt: str = ""
    """Opens the first message, before the symbols, the actions and the state."""
    enable_think: bool = True
    """A reply is `<think>...</think><answer>...</answer>`, with only white space between the two. If false, it is the
    answer alone."""
    use_think_answer_token: bool = True
    """Prefills the opening tag, unless the task has a `reply_prefix`. In `rollmesh play` the tag is optional."""
    use_custom_prompt: bool = False
    """Shows only `prompt` and the state, and takes a reply without tags as the answer."""
    max_tokens: Count = 100
    """Only quoted in the prompt. The task's `max_tokens` limits sampling."""
    max_turns: Count = 1
    """The task's own `max_turns` replaces it. Where it is given, `rollout.turn_limits` cannot exceed it."""
    max_actions_per_turn: Count = 1
    """Further actions in a reply are ignored."""
    max_actions_all_turns: Count | None = None
    """The episode ends on the action that reaches this number."""
    format_penalty: Number = -0.1
    """Paid once for a turn with no action, or with an invalid one. The valid ones still run."""
    action_separator: Name = "||"
    """Splits an answer into actions. Empty ones are dropped."""

    @property
    def action_budget(self) -> int:
        by_turns = self.max_turns * self.max_actions_per_turn
        return min(by_turns, self.max_actions_all_turns or by_turns)


def agent_config(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> AgentConfig:
    given = config.get(AGENT_KEY) or {}
    if not isinstance(given, Mapping):
        raise InputError(f"{AGENT_KEY}: should be a mapping of keys to values")
    return validated(AgentConfig, {**defaults, **given}, AGENT_KEY)


def with_room_to_think(config: Config) -> Config:
    """The usual default of `rollout.max_tokens` would cut every reply off before its answer."""
    played = {entry.task for entry in (*config.data.train, *config.data.eval) if not entry.max_tokens}
    if not any(
        name in played and (task.has_agent or task.env == "dataset") and not task.max_tokens
        for name, task in config.tasks.items()
    ):
        return config
    return config.model_copy(update={"rollout": config.rollout.model_copy(update={"max_tokens": _REPLY_TOKENS})})


def env_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the environment beneath the layer is given."""
    return {key: value for key, value in config.items() if key != AGENT_KEY}
