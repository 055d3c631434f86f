"""Reads an entry of GRL's `agents.yaml` as a task. The schema calls this, so it cannot import the schema."""

from collections.abc import Mapping
from typing import Any

AGENT_KEY = "agent_config"  # where the agent layer's settings stand in a task's config
AGENT_PREFIX = "agent/"  # before an environment's name, it adds the agent layer
_AGENT_TYPES = {f"{name}Agent": name for name in ("sokoban", "tetris", "blocksworld", "gsm8k", "bird", "webshop")}


def has_agent_layer(env: str) -> bool:
    """As far as the environment's name shows."""
    return env in _AGENT_TYPES.values() or env.startswith(AGENT_PREFIX)


def as_task(entry: Mapping[Any, Any], default_timeouts: Mapping[str, float]) -> dict[Any, Any]:
    """`agent_type`, `agent_config` and `env_config` as our keys, and the limits that follow from them."""
    task = dict(entry)
    if (kind := task.pop("agent_type", None)) is not None:
        task.setdefault("env", _AGENT_TYPES.get(str(kind), f"{AGENT_PREFIX}{kind}"))
    if not isinstance(task.get("config", {}), dict):
        return task
    config = _pop_mapping(task, "env_config") | task.get("config", {})
    if AGENT_KEY in task or AGENT_KEY in config or ("max_turns" in task and has_agent_layer(str(task.get("env")))):
        agent = config[AGENT_KEY] = _pop_mapping(task, AGENT_KEY) | _pop_mapping(config, AGENT_KEY)
        if "max_turns" in task:
            agent["max_turns"] = task["max_turns"]
    seconds, timeouts = config.get("step_timeout_seconds"), task.get("timeouts") or {}
    if task.get("env") == "bird" and isinstance(seconds, int | float) and isinstance(timeouts, dict):
        # A slow query should meet the environment's own limit, which is scored, before ours, which is a fault.
        least = {key: max(default_timeouts[key], seconds + 60) for key in ("step", "reset")}
        task["timeouts"] = least | timeouts
    return task | {"config": config}


def _pop_mapping(holder: dict[Any, Any], key: str) -> dict[Any, Any]:
    if not isinstance(value := holder.pop(key, None), dict | None):
        raise ValueError(f"{key} should be a mapping of keys to values")
    return value or {}
