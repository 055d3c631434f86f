"""The rules that make one task of verl's data files and reward function."""

import os
from pathlib import Path
from typing import Any

from rollmesh.config.schema import Integer, Name
from rollmesh.config.sources import read_mapping
from rollmesh.config.verl_line import GYM, ROLLOUT, Effect, Line, Rule, Settings, rule
from rollmesh.errors import InputError

TASK = "dataset"
ALL_ROWS = 10**9
"""An evaluation never takes more than the held-out rows."""

REWARD_SECTIONS = ("custom_reward_function", "reward.custom_reward_function")
_REPLY_TOKENS = 400
_REPLY_KEYS = ("data.max_response_length", f"{ROLLOUT}.response_length", f"{ROLLOUT}.max_tokens")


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
    return bool(files) and f"{GYM}.task_name" not in line.values and not any(map(is_vagen_file, files))


def in_config(**settings: Any) -> Settings:
    return {"tasks": {TASK: {"config": settings}}}


def _one_or_all(files: list[str]) -> str | list[str]:
    return files[0] if len(files) == 1 else files


def _task(files: list[str], line: Line) -> Settings:
    settings: Settings = {"tasks": {TASK: {"env": "dataset", "config": {"path": _one_or_all(files)}}}}
    if not (line.own("rollout.max_tokens") or any(key in line.values for key in _REPLY_KEYS)):
        settings["rollout.max_tokens"] = _REPLY_TOKENS
    return settings


def training(files: list[str], line: Line) -> Settings:
    return _task(files, line) | {"data.train": [TASK]}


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


def column(ours: str) -> Rule:
    return Rule(lambda name, line: in_config(**{ours: name}) if present(line) else "no data file is given", Name)


def reward_rules(section: str) -> dict[str, Rule]:
    """For either spelling. A part may come in one and the rest in the other."""

    def given(line: Line, part: str) -> Any:
        keys = [key for one in REWARD_SECTIONS if (key := f"{one}.{part}") in line.values]
        return line.get(max(keys, key=line.ranks.__getitem__)) if keys else None

    def path(file: str, line: Line) -> Effect:
        if not present(line):
            raise InputError(
                "a reward function needs a data set to score: give data.train_files, or list the function under "
                "config.rewards of a task with env: dataset. Any other environment computes its own rewards"
            )
        place = file.removeprefix("file://")
        if place.startswith("pkg://"):
            place = place.removeprefix("pkg://").replace("/", ".")
        return in_config(rewards=[f"{place}:{given(line, 'name') or 'compute_score'}"])

    def name(function: str, line: Line) -> Effect:
        if given(line, "path"):
            return {}
        if function != "compute_score":  # verl's default, which a copy of its whole config holds
            raise InputError(f"needs {section}.path, the file that defines {function}")
        return f"{section}.path is not given"

    def arguments(values: dict[str, Any], line: Line) -> Effect:
        return in_config(reward_kwargs=values) if present(line) else "there is no reward function to take them"

    return {
        f"{section}.path": Rule(path, Name),
        f"{section}.name": Rule(name, Name),
        f"{section}.reward_kwargs": Rule(arguments, dict[str, Any]),
    }
