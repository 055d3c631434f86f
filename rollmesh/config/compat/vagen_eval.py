"""Reads the files of VAGEN's evaluation, whose entries bear a `tag_id`, as tasks of which every seed is evaluated."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError, field_validator

from rollmesh.config.compat.vagen import SEEDS_KEY, tasks_from
from rollmesh.config.explain import explain
from rollmesh.config.schema import Count, Name, Number, Section, Temperature
from rollmesh.errors import InputError

DEFAULTS_FILE = "eval_default"

_SERVER = "the model is model.path, or the one at engine.url; no other server is called"
_RESULTS = "the results go to run.dir"
_NOT_READ = {"backends": _SERVER, "experiment": _RESULTS, "fileroot": _RESULTS}
_NOT_READ_IN_RUN = {
    "backend": _SERVER,
    "base_seed": "seeds are not drawn as VAGEN draws them; an entry's seed_list names them",
    "max_concurrent_jobs": "episodes run side by side, up to their task's max_concurrent",
    "resume": _RESULTS,
    "live_summary": "the console shows its own progress",
}


class _Chat(Section):
    """The defaults are those of OpenAI's protocol."""

    temperature: Temperature = 1.0
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    top_p: Number = 1.0

    @field_validator("top_p")
    @classmethod
    def _whole(cls, value: float) -> float:
        if value != 1:
            raise ValueError("replies are sampled from the whole distribution. Leave it out")
        return value


class _Extras(Section):
    """The keys that an entry for training lacks."""

    tag_id: Name
    split: str | None = None
    chat_config: _Chat | None = None
    concat_multi_turn: bool = True

    @field_validator("concat_multi_turn")
    @classmethod
    def _with_history(cls, value: bool) -> bool:
        if not value:
            raise ValueError("a turn always sees the turns before it. Leave it out")
        return value


def is_evaluation(content: dict[str, Any]) -> bool:
    envs = content.get("envs")
    return isinstance(envs, list) and any(isinstance(entry, dict) and "tag_id" in entry for entry in envs)


def read(content: dict[str, Any], path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's tasks, and the settings that evaluate them as it says."""
    entries, temperatures = [], []
    for number, raw in enumerate(content["envs"], 1):
        entry = {"chat_config": content.get("default_chat_config")} | (raw if isinstance(raw, dict) else {})
        try:
            extras = _Extras.model_validate({key: entry.pop(key) for key in _Extras.model_fields if key in entry})
        except ValidationError as error:
            raise InputError(f"{path}: entry {number} of envs: {explain(error, _Extras)}") from None
        chat = extras.chat_config or _Chat()
        entry["data_source"] = extras.tag_id
        entry["config"] = _with_paths(entry.get("config"), path.parent)
        entry["max_turns"] = entry.get("max_turns") or _default_turns(content)
        if limit := chat.max_tokens or chat.max_completion_tokens:
            entry["response_length_per_turn"] = limit
        entries.append(entry)
        temperatures.append(chat.temperature)
    tasks = {name: task | {"holdout": 1} for name, task in tasks_from(entries, str(path)).items()}
    settings: dict[str, Any] = {"eval": {"episodes": max(one["config"][SEEDS_KEY]["n_envs"] for one in tasks.values())}}
    if len(set(temperatures)) == 1:
        settings["eval"]["temperature"] = temperatures[0]
    else:
        pairs = zip(tasks, temperatures, strict=True)
        settings["data"] = {"eval": [{"task": name, "temperature": value} for name, value in pairs]}
    return tasks, settings


def own_part(content: dict[str, Any], without_effect: dict[str, str]) -> dict[str, Any]:
    """The file without VAGEN's keys. Those that nothing reads are noted."""
    without_effect |= {key: reason for key, reason in _NOT_READ.items() if key in content}
    rest = {key: value for key, value in content.items() if key not in (*_NOT_READ, "envs", "default_chat_config")}
    if isinstance(run := rest.get("run"), dict):
        without_effect |= {f"run.{key}": reason for key, reason in _NOT_READ_IN_RUN.items() if key in run}
        rest["run"] = {key: value for key, value in run.items() if key not in _NOT_READ_IN_RUN}
    return rest


def _default_turns(content: dict[str, Any]) -> Any:
    experiment, defaults = content.get("experiment"), content.get("defaults")
    if isinstance(experiment, dict) and experiment.get("default_max_turns"):
        return experiment["default_max_turns"]
    inherits = isinstance(defaults, list) and any(Path(str(name)).stem == DEFAULTS_FILE for name in defaults)
    return 5 if inherits else 10


def _with_paths(value: Any, folder: Path, key: str = "") -> Any:
    """VAGEN's evaluation takes an environment's relative paths from the file's folder."""
    if isinstance(value, dict):
        return {name: _with_paths(item, folder, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, folder) for item in value]
    is_path = {"path", "dir", "directory"} & set(key.lower().split("_"))
    if is_path and isinstance(value, str) and value and "://" not in value:
        return os.path.abspath(folder / value)
    return value
