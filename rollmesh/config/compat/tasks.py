"""The rules that say what is played: data files, VAGEN's files, GRL's lists and AgentGym's server."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rollmesh.config.compat import dataset
from rollmesh.config.compat.rule import GYM, Effect, Line, Rule, Settings, rule
from rollmesh.config.compat.vagen import SEEDS_KEY, tasks_from
from rollmesh.config.compat.verl_agent import ENV_NAME, PLACEHOLDERS
from rollmesh.config.schema import Count, Name, Positive
from rollmesh.config.sources import read_mapping
from rollmesh.errors import InputError

_LISTED = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Names = Annotated[list[Name], _LISTED]
Counts = Annotated[list[Count], _LISTED]
Files = Annotated[Names, Field(min_length=1)]

ROUNDS = "algorithm.rounds_ctrl"


def _vagen_tasks(files: list[str]) -> dict[str, Any]:
    envs = []
    for path in (Path(os.path.expanduser(name)) for name in files):
        found = read_mapping(path).get("envs")
        if not isinstance(found, list):
            raise InputError(f"{path} is not a VAGEN file, with a list of envs. Define a task for it under tasks")
        envs += found
    return tasks_from(envs, ", ".join(files))


@rule(Files)
def train_files(files: list[str], line: Line) -> Effect:
    if ENV_NAME in line.values:
        return PLACEHOLDERS
    if dataset.holds_rows(files):
        return dataset.training(files, line)
    tasks = _vagen_tasks(files)
    return {"tasks": tasks, "data.train": list(tasks)}


@rule(Files)
def val_files(files: list[str], line: Line) -> Effect:
    if line.get(f"{GYM}.task_name"):
        return "evaluation is on items held out of data.train_file"
    if ENV_NAME in line.values:
        return PLACEHOLDERS
    if dataset.holds_rows([*line.get("data.train_files", ()), *files]):
        return dataset.validation(files, line)
    trained = _vagen_tasks(line.get("data.train_files")) if line.get("data.train_files") else {}
    found = _vagen_tasks(files)
    tasks, entries = {}, []
    for name, task in found.items():
        if task != trained.get(name):
            while (name := f"{name}-val") in trained | found:
                pass
            tasks[name] = task | {"holdout": 1}
        rows = None if line.own("eval.episodes", after="data.val_files") else task["config"][SEEDS_KEY]["n_envs"]
        entries.append({"task": name, "groups": rows})
    # Rows are held back from training only where evaluation draws on the same ones.
    evaluated = [(task["env"], task["config"]) for task in found.values()]
    tasks |= {name: {"holdout": 0} for name, task in trained.items() if (task["env"], task["config"]) not in evaluated}
    return {"tasks": tasks, "data.eval": entries}


def _grl_lists(names_key: str, side: str, columns: dict[str, tuple[str, str]]) -> dict[str, Rule]:
    """`columns` maps each list that runs beside the names to its field in an entry, and to the key for all entries."""

    def entries(names: list[str], line: Line) -> Effect:
        rows: list[Settings] = [{"task": name} for name in names]
        for key, (field, ours) in columns.items():
            if key not in line.values:
                continue
            if len(counts := line.get(key)) != len(names):
                raise InputError(f"lists {len(names)} task(s), and {key} {len(counts)}: give one number for each")
            if not line.own(ours, after=key):
                rows = [row | {field: count} for row, count in zip(rows, counts, strict=True)]
        return {side: rows}

    def column(ours: str) -> Rule:
        def apply(counts: list[int], line: Line) -> Effect:
            if len(set(counts)) > 1 and names_key not in line.values:
                raise InputError(f"needs {names_key}, to say which task each number is for")
            return {ours: counts[0]} if len(set(counts)) == 1 else {}

        return Rule(apply, Counts)

    return {names_key: Rule(entries, Names)} | {key: column(ours) for key, (_, ours) in columns.items()}


GRL_TRAINING = _grl_lists(
    "rollout.training",
    "data.train",
    {"rollout.agent_group_num": ("groups", "rollout.groups"), "rollout.agent_group_size": ("n", "rollout.n")},
)
GRL_VALIDATION = _grl_lists(
    "rollout.validation",
    "data.eval",
    {
        "rollout.validation_agent_group_num": ("groups", "eval.episodes"),
        "rollout.validation_agent_group_size": ("n", "eval.n"),
    },
)


@rule(Name)
def gym_task(name: str, line: Line) -> Effect:
    return {"tasks": {name: {"env": "agentgym", "config": {"name": name}}}, "data.train": [name]}


def _in_gym_task(takes: Any, part: Callable[[Any], Settings]) -> Rule:
    def apply(value: Any, line: Line) -> Effect:
        if not (name := line.get(f"{GYM}.task_name")):
            raise InputError(f"needs {GYM}.task_name")
        return {"tasks": {name: part(value)}}

    return Rule(apply, takes)


gym_address = _in_gym_task(Name, lambda url: {"config": {"url": url}})
gym_items = _in_gym_task(Name, lambda path: {"config": {"items": path}})
gym_timeout = _in_gym_task(Positive, lambda seconds: {"timeouts": {"reset": seconds, "step": seconds}})


@rule(Annotated[Counts, Field(min_length=1)])
def rounds(limits: list[int], line: Line) -> Effect:
    if len(limits) > 1 and line.get(f"{ROUNDS}.type") == "fixed":
        raise InputError(f"several limits need {ROUNDS}.type=scaling_inter_stepwise")
    return {"rollout.turn_limits": limits}


@rule(Literal["fixed", "scaling_inter_stepwise"])
def rounds_type(_: str, line: Line) -> Effect:
    return {} if line.get(f"{ROUNDS}.rounds") else f"{ROUNDS}.rounds is not given"


@rule(Count)
def max_rounds(limit: int, line: Line) -> Effect:
    return f"{ROUNDS}.rounds sets the limit" if line.get(f"{ROUNDS}.rounds") else {"rollout.turn_limits": [limit]}
