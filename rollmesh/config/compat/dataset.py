"""The rules that make one task of verl's data files and reward function."""

import math
import os
from pathlib import Path
from typing import Any, Literal

from rollmesh.config.compat.rule import GYM, ROLLOUT, Effect, Line, Rule, Settings, rule
from rollmesh.config.compat.verl_agent import ENV_NAME
from rollmesh.config.schema import Integer, Name, Task, Whole
from rollmesh.config.sources import read_mapping
from rollmesh.errors import InputError

TASK = "dataset"
ALL_ROWS = 10**9
"""An evaluation never takes more than the held-out rows."""

_REWARD_SECTIONS = ("custom_reward_function", "reward.custom_reward_function")
_DEFAULT_REWARD = "compute_score"
_DEFAULT_PROMPT_LENGTH = 512
_TURNS = f"{ROLLOUT}.multi_turn"


def is_vagen_file(name: str) -> bool:
    """VAGEN gives the same two keys a file that lists environments, where verl gives them rows."""
    path = Path(os.path.expanduser(name))
    if path.suffix in (".yaml", ".yml"):
        return True
    if path.suffix in (".parquet", ".jsonl", ".csv"):
        return False
    try:
        with path.open("rb") as file:
            mentioned = b"envs" in file.read(4096)  # parsing a large JSON file as YAML would take seconds
        return mentioned and isinstance(read_mapping(path).get("envs"), list)
    except (OSError, InputError):
        return False


def holds_rows(files: list[str]) -> bool:
    kinds = {is_vagen_file(name) for name in files}
    if len(kinds) > 1:
        raise InputError("mixes data files with VAGEN's files of environments. Define the tasks under tasks")
    return kinds == {False}


def present(line: Line) -> bool:
    """Whether the line names a data set."""
    files = line.get("data.train_files") or line.get("data.val_files")
    elsewhere = f"{GYM}.task_name" in line.values or ENV_NAME in line.values
    return bool(files) and not elsewhere and not of_vagen(line)


def of_vagen(line: Line) -> bool:
    return any(map(is_vagen_file, line.get("data.train_files") or line.get("data.val_files") or ()))


def _data_sets(line: Line) -> list[Task]:
    return [task for task in line.config.tasks.values() if task.env == "dataset"]


def played(line: Line) -> bool:
    """Whether any task is a data set, in verl's keys or in ours. For late rules."""
    return bool(_data_sets(line))


def has_tools(line: Line) -> bool:
    return any(task.config.get("tools") or task.config.get("mcp") for task in _data_sets(line))


def in_task(**settings: Any) -> Settings:
    return {"tasks": {TASK: settings}}


def in_config(**settings: Any) -> Settings:
    return in_task(config=settings)


def _one_or_all(files: list[str]) -> str | list[str]:
    return files[0] if len(files) == 1 else files


def training(files: list[str], line: Line) -> Settings:
    return {"tasks": {TASK: {"env": "dataset", "config": {"path": _one_or_all(files)}}}, "data.train": [TASK]}


def validation(files: list[str], line: Line) -> Settings:
    if "data.train_files" in line.values:
        settings = in_config(eval_path=_one_or_all(files))
    elif line.training:
        raise InputError("needs data.train_files. A task of your own takes its evaluation rows as config.eval_path")
    else:
        settings = training(files, line)
        settings["tasks"][TASK]["holdout"] = 1
    if not (line.own("eval.episodes") or line.own("data.eval") or line.get("data.val_max_samples", -1) > 0):
        settings["eval.episodes"] = ALL_ROWS
    return settings


@rule(Integer)
def validation_rows(count: int, line: Line) -> Effect:
    if count > 0:
        return {"eval.episodes": count}
    return {} if present(line) and "data.val_files" in line.values else "eval.episodes limits an evaluation"


def _needs_files(line: Line, ours: str) -> str:
    """For a key that describes data files, on a line without any."""
    if played(line):
        raise InputError(f"it is for data.train_files. A task of your own takes {ours}")
    return "no data file is given"


def column(ours: str, default: str) -> Rule:
    def apply(name: str, line: Line) -> Effect:
        if name == default:  # unlike a column that is named, the default one for images may be missing
            return {} if present(line) else "no data file is given"
        return in_config(**{ours: name}) if present(line) else _needs_files(line, f"config.{ours}")

    return Rule(apply, Name, late=True)


@rule(Whole, late=True)
def turns(count: int, line: Line) -> Effect:
    """For the limit on replies and the one on tools' results, after the last of which the model replies once more."""
    if not count:
        return "0 sets no limit; a task's max_turns limits its episodes"
    if not present(line):
        return _needs_files(line, "max_turns") if played(line) else "a task's max_turns limits its episodes"
    replies = line.get(f"{_TURNS}.max_assistant_turns") or math.inf
    results = line.get(f"{_TURNS}.max_user_turns") or math.inf
    return in_task(max_turns=min(replies, results + 1))


def _limited_prompts(line: Line, **settings: Any) -> Effect:
    if not present(line):
        return _needs_files(line, "max_prompt_tokens and long_prompts")
    return in_task(max_prompt_tokens=line.config.tasks[TASK].max_prompt_tokens or _DEFAULT_PROMPT_LENGTH, **settings)


@rule(bool, late=True)
def filter_prompts(on: bool, line: Line) -> Effect:
    return _limited_prompts(line, long_prompts="skip") if on else "no row is left out unless long_prompts is skip"


@rule(Literal["error", "left", "right", "middle"], late=True)
def truncation(_: str, line: Line) -> Effect:
    """The run does as verl would for as long as no prompt needs cutting, and else it is refused at its start."""
    return _limited_prompts(line)


def _of_reward(line: Line, part: str) -> Any:
    """One part may come in the older spelling and another in the newer."""
    return line.latest([f"{section}.{part}" for section in _REWARD_SECTIONS])


def reward_name(line: Line) -> str | None:
    return (_of_reward(line, "name") or _DEFAULT_REWARD) if _of_reward(line, "path") else None


@rule(Name)
def _reward_path(file: str, line: Line) -> Effect:
    if not present(line):
        raise InputError(
            "a reward function needs a data set to score: give data.train_files, or list the function under "
            "config.rewards of a task with env: dataset. Any other environment computes its own rewards"
        )
    place = file.removeprefix("file://")
    if place.startswith("pkg://"):
        place = place.removeprefix("pkg://").replace("/", ".")
    return in_config(rewards=[f"{place}:{reward_name(line)}"])


@rule(Name)
def _reward_function(name: str, line: Line) -> Effect:
    if reward_name(line):
        return {}
    if name != _DEFAULT_REWARD:  # a copy of verl's whole config holds that one
        raise InputError(f"needs custom_reward_function.path, the file that defines {name}")
    return "custom_reward_function.path is not given"


@rule(dict[str, Any], late=True)
def _reward_arguments(values: dict[str, Any], line: Line) -> Effect:
    return in_config(reward_kwargs=values) if present(line) else _needs_files(line, "config.reward_kwargs")


REWARD_RULES = {
    f"{section}.{name}": rule
    for section in _REWARD_SECTIONS
    for name, rule in {"path": _reward_path, "name": _reward_function, "reward_kwargs": _reward_arguments}.items()
}
