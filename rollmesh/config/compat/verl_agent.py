"""The rules for verl-agent, whose rows are turns, and whose data files only count the environments to start."""

import os

from rollmesh.config.compat.rule import ACTOR, ROLLOUT, Effect, Line, Rule, Settings, ignored, rule
from rollmesh.config.schema import Count, Name, NonNegative
from rollmesh.errors import InputError

ENV_NAME = "env.env_name"
PLACEHOLDERS = "verl-agent's data files only count environments; the task has its own items"

_SWITCH = f"{ACTOR}.use_invalid_action_penalty"
_COEF = f"{ACTOR}.invalid_action_penalty_coef"
_DEFAULT_COEF = 0.1
_DEFAULT_TURNS = 50
_NEAREST = {
    "search": "tasks.search={env: agentgym, config: {name: searchqa, url: URL}}",
    "sokoban": "tasks.sokoban.env=sokoban",
}


def assumed(line: Line) -> Settings:
    settings: Settings = {"reward.per_turn": True, "algorithm.gamma": 1.0, "algorithm.entropy_coef": 0.001}
    if line.get(_SWITCH, True):
        settings["reward.invalid_penalty"] = _DEFAULT_COEF
    if line.config.algorithm.name == "gigpo":
        settings["algorithm.scale_by_std"] = False
    if ENV_NAME in line.values:
        settings["rollout.turn_limits"] = [_DEFAULT_TURNS]
    return settings


def epochs(count: int, line: Line) -> Effect:
    """An epoch is a pass over the placeholders, of which verl-agent's scripts write one batch."""
    if "trainer.total_training_steps" in line.values:
        return "trainer.total_training_steps takes its place"
    if line.get(ENV_NAME) == "search":  # its rows are the questions, which the task now holds
        return {"run.epochs": count}
    files = [os.path.expanduser(name) for name in line.get("data.train_files", ())]
    rows = sum(_rows(name) for name in files if os.path.isfile(name))
    return {"run.steps": count * max(1, rows // line.get("data.train_batch_size", rows or 1))}


def _rows(file: str) -> int:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_metadata(file).num_rows
    except (OSError, ValueError):
        raise InputError(f"the rows of {file} cannot be counted. Give trainer.total_training_steps") from None


@rule(Name)
def _environment(name: str, line: Line) -> Effect:
    if any(layer["tasks"] for layer in line.layers):
        return "the task that you define is played in its place, with its own prompts, history and rewards"
    nearest = _NEAREST.get(name.lower(), "tasks.NAME.env=module:Class")
    raise InputError(f"verl-agent's environments are not loaded. Define a task to play in place of {name}: {nearest}")


@rule(Count)
def _group_size(n: int, line: Line) -> Effect:
    if line.get(f"{ROLLOUT}.n", 1) > 1:
        raise InputError(f"{ROLLOUT}.n sets the size of a group too; give one of the two")
    return {"rollout.n": n}


@rule(Count)
def _validation_size(count: int, line: Line) -> Effect:
    if ENV_NAME in line.values:
        return {"eval.episodes": count}
    return "evaluation plays the same held-out items each time, as many as eval.episodes"


@rule(NonNegative)
def _penalty_coef(coef: float, line: Line) -> Effect:
    if not line.get(_SWITCH, True):
        return "use_invalid_action_penalty is off"
    return {"reward.per_turn": True, "reward.invalid_penalty": coef}


@rule(bool)
def _penalty_switch(on: bool, line: Line) -> Effect:
    if not on:
        return {"reward.invalid_penalty": 0.0}
    if _COEF in line.values or line.own("reward.invalid_penalty"):
        return {"reward.per_turn": True}
    return {"reward.per_turn": True, "reward.invalid_penalty": _DEFAULT_COEF}


RULES: dict[str, Rule] = {
    ENV_NAME: _environment,
    "env.rollout.n": _group_size,
    "data.val_batch_size": _validation_size,
    _SWITCH: _penalty_switch,
    _COEF: _penalty_coef,
    **{
        f"env.{name}": ignored("it sets up one of verl-agent's environments; a task has its own config")
        for name in ("history_length", "alfworld", "search", "sokoban", "webshop")
    },
}
