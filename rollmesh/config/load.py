"""Merges defaults, files and key=value arguments into one `Config`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollmesh import configs
from rollmesh.config import secrets
from rollmesh.config.combinations import check_combinations, idle_keys
from rollmesh.config.compat import hydra, vagen_eval
from rollmesh.config.compat.grl import with_room_to_think
from rollmesh.config.compat.grl_entry import AGENT_KEY
from rollmesh.config.compat.translate import own_part, translate
from rollmesh.config.compat.vagen import tasks_from
from rollmesh.config.explain import nearest, validated
from rollmesh.config.schema import Config
from rollmesh.config.sources import parse_override, read_mapping
from rollmesh.errors import InputError

RECIPES = Path(configs.__file__).parent
Sources = Sequence[str | Mapping[str, Any]]

# These hold prompts and data, in which `${...}` and `???` must stay text. Only Hydra could resolve its own section.
_VERBATIM = {("tasks",), ("engine", "replies"), ("model", "chat_template_kwargs"), ("hydra",)}


class _Verbatim:
    """Carries a value through OmegaConf unseen. It would look inside a dataclass."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(frozen=True)
class Resolved:
    """A config, with what its user should be told about the keys that were given."""

    config: Config
    without_effect: dict[str, str]  # the reason for each key
    assumed: dict[str, Any]  # our keys that took the other system's default

    def notes(self) -> list[str]:
        """What became of the given keys, where that is not what they ask for."""
        notes = [f"no effect: {key}: {reason}" for key, reason in self.without_effect.items()]
        settings = " ".join(f"{key}={str(value).lower()}" for key, value in self.assumed.items())
        return [*notes, f"assumed, as in verl: {settings}"] if settings else notes


def load_config(files: Sources = (), overrides: Sequence[str] = (), *, training: bool = True) -> Config:
    """Merge recipes, files or nested mappings, then `key=value` overrides, over the defaults.

    With `training` false, settings that only rule out training (groups of one, say) are let through.
    """
    return resolve_config(files, overrides, training=training).config


def resolve_config(files: Sources = (), overrides: Sequence[str] = (), *, training: bool = True) -> Resolved:
    unread: dict[str, str] = {}
    primary, overrides = hydra.primary_file(overrides, unread)
    given = [layer for name in (*primary, *files) for layer in _read(name, unread)]
    given += [_with_tasks(parse_override(text), Path()) for text in overrides]
    defaults = read_mapping(RECIPES / "defaults.yaml")
    own_tasks = list(dict.fromkeys(name for layer in given for name in layer["tasks"]))

    def merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
        return _merge([defaults, *layers])

    def build(layers: list[dict[str, Any]]) -> Config:
        config = _validate(secrets.filled(own_part(merge(layers), given)), layers, own_tasks or list(defaults["tasks"]))
        if config.algorithm.name == "sft" and not (own_tasks or _sets(layers, "eval", "every")):
            # The built-in task would say nothing about a user's own chat data.
            return config.model_copy(update={"eval": config.eval.model_copy(update={"every": 0})})
        return config

    translation = translate(given, merge, build, training)
    try:
        config = build(translation.layers)
        check_combinations(config, training)
    except InputError as error:
        raise InputError(translation.trace(str(error))) from None

    used = {*own_tasks, *(entry.task for entry in (*config.data.train, *config.data.eval))}
    config = config.model_copy(update={"tasks": {name: task for name, task in config.tasks.items() if name in used}})
    idle = idle_keys(config, defaults) if training else {}
    return Resolved(config, unread | translation.without_effect | idle, translation.assumed)


def _validate(raw: dict[str, Any], layers: list[dict[str, Any]], tasks: list[str]) -> Config:
    data = raw["data"]
    if isinstance(data, dict):
        if data["train"] is None:
            data["train"] = tasks
        if data["eval"] is None and isinstance(data["train"], list):
            data["eval"] = _evaluating(data["train"])
    run = raw["run"]
    if isinstance(run, dict) and run["epochs"] and not _sets(layers, "run", "steps"):
        run["steps"] = None
    config = validated(Config, raw)
    at_once = {"max_concurrent": config.rollout.max_concurrent}
    resolved = {
        name: task if "max_concurrent" in task.model_fields_set else task.model_copy(update=at_once)
        for name, task in config.tasks.items()
    }
    config = config.model_copy(update={"tasks": resolved})
    return config if _sets(layers, "rollout", "max_tokens") else with_room_to_think(config)


def _sets(layers: list[dict[str, Any]], section: str, key: str) -> bool:
    return any(key in (layer.get(section) or {}) for layer in layers)


def dump_config(config: Config) -> str:
    """YAML without secrets. With their variables set, `load_config` reads it back to an equal config."""
    return yaml.dump(secrets.concealed(_written(config))[0], Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def secret_variables(config: Config) -> dict[str, str]:
    """What a process needs beside this one's variables, to load the dumped config."""
    return secrets.concealed(_written(config))[1]


def check_secrets(config: Config, plays: bool = True) -> None:
    """A command that `plays` no episode does without the tasks' secrets."""
    if missing := secrets.unfilled(config.model_dump(exclude=None if plays else {"tasks"})):
        needs = "".join(f"\n  set {name}, or give {key}" for name, key in missing.items())
        raise InputError(f"the config refers to secrets, which are never stored:{needs}")


def _written(config: Config) -> dict[str, Any]:
    raw = config.model_dump()
    for name, task in config.tasks.items():
        if "max_turns" not in task.model_fields_set:  # written out, it would override the environment's own limit
            del raw["tasks"][name]["max_turns"]
        if task.max_concurrent == config.rollout.max_concurrent:  # so that it goes on following that key
            del raw["tasks"][name]["max_concurrent"]
    for side in ("train", "eval"):
        entries = [{key: value for key, value in entry.items() if value is not None} for entry in raw["data"][side]]
        raw["data"][side] = [entry["task"] if len(entry) == 1 else entry for entry in entries]
    return raw


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Plain YAML would leave the text "1e-6" bare, which our reader takes for a number.
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if data[:1] in "+-.0123456789" else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def merge_settings(base: Mapping[Any, Any], over: Mapping[Any, Any]) -> dict[Any, Any]:
    """Merge two environment configs by the same rules as the rest: mappings deeply, all else by replacing."""
    return _merge([{"tasks": dict(base)}, {"tasks": dict(over)}])["tasks"]


def _read(source: str | Mapping[str, Any], unread: dict[str, str]) -> list[dict[str, Any]]:
    return [_with_tasks(dict(source), Path())] if isinstance(source, Mapping) else _read_file(_find(source), unread)


def _find(name: str) -> Path:
    recipes = {path.stem: path for path in RECIPES.glob("*.yaml")}
    path = Path(os.path.expanduser(name))
    if name in recipes and not path.is_file():
        return recipes[name]
    if not path.exists():
        raise InputError(f"--config {name}: no such file or recipe{nearest(name, recipes)}")
    return path


def _read_file(path: Path, unread: dict[str, str], within: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The file's layer, among those of the files in its `defaults` list."""
    if path.resolve() in within:
        raise InputError(f"{path}: its defaults lead back to itself")
    if within and path.name == hydra.TASKS_FILE:
        return [_with_tasks({"tasks": path.name}, path.parent)]
    layer = read_mapping(path)
    if vagen_eval.is_evaluation(layer):
        tasks, settings = vagen_eval.read(layer, path)
        layer = merge_settings({**settings, "tasks": tasks}, vagen_eval.own_part(layer, unread))
    order = hydra.included(path, layer.pop("defaults", None) or [], unread)
    imported = tasks_from(layer.pop("envs"), str(path)) if "envs" in layer else {}
    layer = _with_tasks(layer, path.parent)
    layer["tasks"] = merge_settings(imported, layer["tasks"])
    within = (*within, path.resolve())
    return [one for other in order for one in (_read_file(other, unread, within) if other else [layer])]


def _with_tasks(layer: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Replace `tasks: PATH` by the tasks in that file, looked for beside the config and then in the current folder."""
    tasks = layer.get("tasks") or {}
    if isinstance(tasks, str):
        path = Path(os.path.expanduser(tasks))
        tasks = read_mapping(file := folder / path if (folder / path).exists() else path)
        if set(tasks) == {"tasks"}:
            tasks = tasks["tasks"]
        elif vagen_eval.is_evaluation(tasks):
            tasks, settings = vagen_eval.read(tasks, file)
            layer = merge_settings(settings, layer)
        elif isinstance(tasks.get("envs"), list):
            tasks = tasks_from(tasks["envs"], str(path))
        if not tasks:
            raise InputError(f"{path}: holds no task")
    if not isinstance(tasks, dict):
        raise InputError("tasks: should map names to tasks, or be the path of a file that does")
    return {**layer, "tasks": {str(name): _in_one_spelling(task) for name, task in tasks.items()}}


def _in_one_spelling(task: Any) -> Any:
    """GRL's two mappings go into `config` before layers merge, so that the later one wins in either spelling."""
    if not isinstance(task, dict) or not isinstance(task.get("config", {}), dict):
        return task
    task = dict(task)
    moved: dict[Any, Any] = {}
    if isinstance(task.get("env_config"), dict):
        moved |= task.pop("env_config")
    if isinstance(task.get(AGENT_KEY), dict):
        moved[AGENT_KEY] = task.pop(AGENT_KEY)
    return task | {"config": merge_settings(moved, task.get("config", {}))} if moved else task


def _merge(layers: Iterable[dict[str, Any]]) -> dict[str, Any]:
    try:
        nodes = [OmegaConf.create(_hide(layer, ()), flags={"allow_objects": True}) for layer in layers]
        # The nodes are copies already, which `merge` would copy again.
        return _reveal(OmegaConf.to_container(OmegaConf.unsafe_merge(*nodes), resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from None


def _hide(value: Any, path: tuple[Any, ...], verbatim: bool = False) -> Any:
    verbatim = verbatim or path in _VERBATIM or (isinstance(value, str) and bool(secrets.REFERENCE.search(value)))
    if isinstance(value, dict):
        # A section left empty, as when all of its keys are commented out, changes nothing.
        items = [(key, item) for key, item in value.items() if path or item is not None]
        return {key: _hide(item, (*path, key), verbatim) for key, item in items}
    # Lists are replaced whole. Hidden, one that meets a mapping reaches the schema, which names the key.
    return _Verbatim(value) if verbatim or isinstance(value, list) else value


def _reveal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _reveal(item) for key, item in value.items()}
    return value.value if isinstance(value, _Verbatim) else value


def _evaluating(train: list[Any]) -> list[Any]:
    """Evaluation entries for these training entries: each task once, with the same room for its replies."""
    entries = {}
    for entry in train:
        fields = entry if isinstance(entry, dict) else {"task": entry}
        entries[str(fields.get("task"))] = {"task": fields.get("task"), "max_tokens": fields.get("max_tokens")}
    return list(entries.values())
