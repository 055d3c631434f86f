"""Hydra's two ways to name a file: the --config-name flag, and a file's `defaults` list."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollmesh.config.compat.vagen_eval import DEFAULTS_FILE
from rollmesh.errors import InputError

_FLAGS = {
    "--config-name": "--config-name",
    "-cn": "--config-name",
    "--config-path": "--config-path",
    "-cp": "--config-path",
    "--config-dir": "--config-path",
    "-cd": "--config-path",
}
TASKS_FILE = "agents.yaml"
"""In a `defaults` list, this is GRL's file of tasks, and holds no settings."""

_SELF = "_self_"
_VERL_DEFAULTS = "verl's defaults are not read; docs/reference/verl.md lists those that are assumed"
_NOT_READ = {
    "ppo_trainer": _VERL_DEFAULTS,
    DEFAULTS_FILE: "it holds VAGEN's servers and folders, which are not read",
    "env_registry": "VAGEN's registry is looked up when a task names one of its environments",
}
# These come with the other system, which need not be on this machine.
_STOCK = {"ppo_trainer", "vagen_multiturn"}


def flags_as_arguments(arguments: Sequence[str]) -> list[str]:
    """Move Hydra's flags behind `--`, from where they reach `load_config` among the overrides."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, rest = _take_flags(arguments[:end])
    if not flags:
        return list(arguments)
    return [*rest, "--", *(f"{flag}={value}" for flag, value in flags.items()), *arguments[end + 1 :]]


def primary_file(overrides: Sequence[str], without_effect: dict[str, str]) -> tuple[list[str], list[str]]:
    """The file that Hydra's flags name, if any, and the other overrides."""
    flags, rest = _take_flags(overrides)
    if "--config-name" not in flags:
        without_effect |= dict.fromkeys(flags, "--config-name is not given")
        return [], rest
    name = flags["--config-name"].removesuffix(".yaml")
    folders = [os.path.expanduser(flags["--config-path"])] if "--config-path" in flags else [".", "configs"]
    paths = [Path(folder, f"{name}.yaml") for folder in folders]
    found = next(filter(os.path.isfile, paths), None)
    if found and name != "ppo_trainer":
        return [str(found)], rest
    missing = f"there is no {' or '.join(map(str, paths))}"
    if "megatron" in name:
        raise InputError(f"--config-name {name}: there is no Megatron engine. Start from an FSDP launch line")
    if name not in _STOCK:
        raise InputError(f"--config-name {name}: {missing}")
    without_effect |= dict.fromkeys(flags, _VERL_DEFAULTS if name == "ppo_trainer" else missing)
    return [], rest


def included(path: Path, defaults: Any, without_effect: dict[str, str]) -> list[Path | None]:
    """The files of a `defaults` list, in order, with None in the place of the file itself."""
    if not isinstance(defaults, list):
        raise InputError(f"{path}: defaults should be a list of files, as in Hydra")
    order: list[Path | None] = []
    for entry in defaults:
        if entry == _SELF:
            order.append(None)
        elif isinstance(entry, dict):
            without_effect[f"defaults: {', '.join(map(str, entry))}"] = "Hydra's config groups are not read"
        elif (name := str(entry).removesuffix(".yaml")) in _NOT_READ or Path(name).name == DEFAULTS_FILE:
            without_effect[f"defaults: {name}"] = _NOT_READ[Path(name).name]
        elif f"{name}.yaml" == TASKS_FILE and not (path.parent / TASKS_FILE).exists():
            without_effect[f"defaults: {name}"] = (
                f"there is no {path.parent / TASKS_FILE}; give the tasks as tasks=FILE"
            )
        else:
            order.append(path.parent / f"{name}.yaml")
    return order if _SELF in defaults else [*order, None]


def _take_flags(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    flags, rest, remaining = {}, [], iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag not in _FLAGS:
            rest.append(argument)
        elif value := value if equals else next(remaining, ""):
            flags[_FLAGS[flag]] = value
        else:
            raise InputError(f"{flag} needs a value")
    return flags, rest
