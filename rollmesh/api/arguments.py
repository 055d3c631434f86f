"""Turns the arguments of `train` and `evaluate` into a config, in which each object stands under a name."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import yaml

from rollmesh.api.identity import with_digests, with_folder
from rollmesh.config import Config, dump_config, load_config, resolve_config
from rollmesh.config.load import check_secrets
from rollmesh.config.sources import nested, parse_override
from rollmesh.data.given import as_path
from rollmesh.errors import InputError
from rollmesh.store.paths import stored_config
from rollmesh.store.s3.client import cache_dir
from rollmesh.utils import functions
from rollmesh.utils.console import Console

Source = str | os.PathLike[str] | Mapping[str, Any] | Config

_DATASET = "dataset"
_DATA_KEYS = "path", "eval_path"


class Arguments:
    """The objects keep their names until it is left."""

    def __init__(
        self,
        config: Any,
        model: Any,
        dataset: Any,
        eval_dataset: Any,
        rewards: Any,
        tools: Any,
        env: Any,
        loss: Any,
        advantage: Any,
        callbacks: Any,
    ) -> None:
        if not isinstance(model, str | os.PathLike | None):
            raise InputError(f"model should be a name on the hub or a folder, not a {type(model).__name__}")
        self._sources = config if isinstance(config, list | tuple) else [] if config is None else [config]
        self._env = env
        self._data = _given(path=dataset, eval_path=eval_dataset, rewards=_listed(rewards), tools=_listed(tools))
        self._own = {
            "model": _given(path=model),
            "algorithm": _given(loss=loss, name=advantage),
            "run": _given(callbacks=_listed(callbacks)),
        }
        self._names: dict[str, tuple[Any, ...]] = {}  # each with the key that it stands under

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        functions.forget(self._names)

    def for_training(self) -> Config:
        return with_folder(with_digests(self._resolve(self._layers(), training=True)))

    def for_evaluation(self) -> Config:
        layers = self._layers()
        named = [folder for layer in layers if isinstance(layer, dict) and (folder := layer.get("run", {}).get("dir"))]
        if named and (stored := stored_config([], [f"run.dir={named[-1]}"])):
            self._new_rows_are_for_evaluation(load_config([str(stored)], training=False))
            return self._resolve([str(stored), {"engine": {"attach": None}}, *layers], training=False)
        # No run has trained on these rows, so all are evaluated.
        if "eval_path" in self._data:
            self._data.setdefault("path", self._data["eval_path"])
        config = self._resolve(layers, training=False, holdout=1 if "path" in self._data else None)
        return with_folder(with_digests(config), "-eval")

    def _new_rows_are_for_evaluation(self, trained: Config) -> None:
        """`dataset` may be the run's own, since one set of arguments serves `train` and `evaluate`."""
        if "path" not in self._data or "eval_path" in self._data:
            return
        given = self._data["path"] = as_path(self._data["path"], "dataset", cache_dir() / "data")
        own = [_places(task.config.get("path")) for task in trained.tasks.values() if task.env == _DATASET]
        if own and _places(given) not in own:
            self._data["eval_path"] = self._data.pop("path")

    def _layers(self) -> list[Any]:
        layers: list[Any] = []
        for source in self._sources:
            if isinstance(source, Config):
                layers.append(yaml.safe_load(dump_config(source)))
            elif isinstance(source, Mapping):
                layers += [self._named(nested(str(key).split("."), value), ()) for key, value in source.items()]
            elif not isinstance(source, str | os.PathLike):
                raise InputError(f"config should hold recipes, paths, mappings or key=value, not {source!r:.60}")
            elif isinstance(source, str) and "=" in source and not os.path.exists(source):
                layers.append(parse_override(source))
            else:
                layers.append(os.fspath(source))
        return layers

    def _resolve(self, layers: list[Any], training: bool, holdout: float | None = None) -> Config:
        name, task = self._task(layers)
        own = self._own | ({"tasks": {name: task | _given(holdout=holdout)}} if task else {})
        resolved = resolve_config([*layers, self._named(own, ())], training=training)
        config = resolved.config
        for note in resolved.notes():
            Console().say(note)
        check_secrets(config)
        if task and name not in (entry.task for entry in (config.data.train if training else config.data.eval)):
            raise InputError(f"data.{'train' if training else 'eval'} leaves out the task {name} that was given")
        if self._data and "path" not in config.tasks[name].config:
            raise InputError(f"{' and '.join(self._data).replace('eval_path', 'eval_dataset')}: give a dataset too")
        for given, key in () if config.cluster.local else self._names.items():
            if key[0] == "tasks" or (training and key == ("algorithm", "loss")):  # the others stay in this process
                functions.pack(given)
        return config

    def _task(self, layers: list[Any]) -> tuple[str, dict[str, Any]]:
        """The task that the arguments describe. Data, rewards and tools go to the config's one data set, if any."""
        task = dict(self._env) if isinstance(self._env, Mapping) else _given(env=self._env)
        if task and "env" not in task:
            raise InputError("env: a mapping describes a task, and needs the key env")
        if task and task["env"] != _DATASET:
            if self._data:
                raise InputError("dataset, rewards and tools make an environment of their own, and cannot go with env")
            return functions.short_name(self._named(task["env"], ("tasks",))).lower().replace("/", "_"), task
        if not (task or self._data):
            return "", {}
        others: list[str] = []
        with suppress(InputError):  # the config may be whole only with the arguments
            others = [name for name, task in load_config(layers, training=False).tasks.items() if task.env == _DATASET]
        if len(others) > 1 and _DATASET not in others:
            raise InputError(f"the config has several data sets ({', '.join(others)}); give their rewards there")
        config = {**task.get("config", {}), **self._data}
        return others[0] if len(others) == 1 else _DATASET, task | {"env": _DATASET, "config": config}

    def _named(self, value: Any, key: tuple[Any, ...]) -> Any:
        """A copy that a config file could hold."""
        if key[:1] == ("tasks",) and key[2:3] == ("config",) and key[3:] in zip(_DATA_KEYS) and _holds_rows(value):
            return as_path(value, "dataset" if key[-1] == "path" else "eval_dataset", cache_dir() / "data")
        if isinstance(value, Mapping):
            return {name: self._named(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._named(item, key) for item in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if callable(value):
            self._names[name := functions.give(value)] = key
            return name
        if hasattr(value, "tolist"):
            return value.tolist()
        if not isinstance(value, str | int | float | None):
            kind = type(value).__name__
            raise InputError(f"{'.'.join(map(str, key))}: a config holds plain values and functions, and no {kind}")
        return value


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _listed(value: Any) -> list[Any] | None:
    return None if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _places(paths: Any) -> set[str]:
    return {os.path.abspath(os.path.expanduser(path)) for path in _listed(paths) or ()}


def _holds_rows(value: Any) -> bool:
    return not isinstance(value, str | int | None)
