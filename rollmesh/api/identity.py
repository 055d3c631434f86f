"""Which run a call means: the same one with the same functions and data, and a new one after an edit."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from rollmesh.config import Config, Task, dump_config, load_config
from rollmesh.data.demos import demo_files
from rollmesh.errors import InputError
from rollmesh.harness.registry import data_files
from rollmesh.store.paths import run_dir
from rollmesh.store.s3.client import shown
from rollmesh.utils import functions
from rollmesh.utils.fingerprint import fingerprint

_WHAT_IS_LEARNED = (
    "model",
    "tasks",
    "data",
    "rollout",
    "algorithm",
    "reward",
    "filter",
    "kl",
    "critic",
    "optim",
    "imitation",
    "teacher",
    "replay",
    "selection",
)
_FUNCTION_KEYS = "rewards", "tools"


def with_digests(config: Config) -> Config:
    """A function that is only named gets a digest of its code, as one that is given has."""

    def with_digest(name: str) -> str:
        if name == functions.without_digest(name):
            with suppress(InputError):  # the run's own checks will refuse it
                return f"{name}@{fingerprint(functions.load(name, 'function'))}"
        return name

    return _with_functions(config, with_digest)


def with_folder(config: Config, suffix: str = "") -> Config:
    """Without `run.dir`, the folder's name ends in a digest of all that decides what is learned."""
    if config.run.dir:
        return config
    written = yaml.safe_load(dump_config(config))
    files = [file for name, task in config.tasks.items() for file in _files(partial(data_files, name, task))]
    files += [file for name in config.demos for file in _files(partial(demo_files, name))]
    defaults = yaml.safe_load(dump_config(load_config()))
    defaults["tasks"] = dict.fromkeys(config.tasks, Task(env="-").model_dump(mode="json"))
    settings = _changed({name: written[name] for name in _WHAT_IS_LEARNED}, defaults)
    digest = fingerprint([settings, config.run.init_from, *map(_content, files)])
    folder = f"{run_dir(config)}-{digest}{suffix}"
    return config.model_copy(update={"run": config.run.model_copy(update={"dir": folder})})


def check_trained(config: Config, folder: Path) -> None:
    """A run that had already finished took no step, and so was not trained with a function that has changed."""
    stored = (folder / "config.yaml").read_text(encoding="utf-8")

    def check(name: str) -> str:
        plain = functions.without_digest(name)
        from_a_command = plain in stored and f"{plain}@" not in stored  # which stores no digest
        if name not in stored and not from_a_command:
            raise InputError(
                f"run.dir: {shown(folder)} holds a finished run, which had another {functions.short_name(name)}. "
                "Choose another run.dir, or raise run.steps to go on from its weights"
            )
        return name

    _with_functions(config, check)


def _changed(settings: Any, defaults: Any) -> Any:
    """Without the keys that have their defaults, so that a release that adds one still finds the run."""
    if not (isinstance(settings, dict) and isinstance(defaults, dict)):
        return settings
    return {
        key: _changed(value, defaults.get(key)) for key, value in settings.items() if value != defaults.get(key, ...)
    }


def _with_functions(config: Config, change: Callable[[str], str]) -> Config:
    """Changes the name of each function of the user's that decides what is learned."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, str) and ":" in value else value

    tasks = {}
    for name, task in config.tasks.items():
        own = {key: changed(task.config[key]) for key in _FUNCTION_KEYS if task.env == "dataset" and key in task.config}
        tasks[name] = task.model_copy(update={"env": changed(task.env), "config": task.config | own})
    names = {"name": changed(config.algorithm.name), "loss": changed(config.algorithm.loss)}
    return config.model_copy(update={"tasks": tasks, "algorithm": config.algorithm.model_copy(update=names)})


def _files(find: Callable[[], list[Path]]) -> list[Path]:
    try:
        paths = find()
    except InputError:  # if they are needed, the run's own checks will refuse it
        return []
    return [file for path in paths for file in (path, *sorted(path.glob("data-*.arrow"))) if file.is_file()]


def _content(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
