"""An evaluation's results item by item, and the choice of training rows by them."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from rollmesh.config import Task
from rollmesh.config.schema import Share
from rollmesh.errors import InputError
from rollmesh.rollout.split import config_digest
from rollmesh.store.files import FORMAT, read_versioned, to_json, write_atomically
from rollmesh.store.paths import durable
from rollmesh.store.s3.client import is_url, shown
from rollmesh.store.s3.download import fetch_file, refresh
from rollmesh.types import Group

FILE = "pass_rates.json"


class _Item(BaseModel):
    """`episodes` counts the scored ones. With none, there is no rate."""

    item: int
    pass_rate: Share | None
    episodes: int = 0
    successes: int = 0
    dropped: int = 0


class _Results(BaseModel):
    """`config` and `rows` are hashes, of the environment's settings and of its rows in their order."""

    env: str
    size: int | None
    config: str | None = None
    rows: str | None = None
    items: list[_Item]


def write_pass_rates(
    path: Path,
    groups: Sequence[Group],
    tasks: Mapping[str, Task],
    sizes: Mapping[str, int | None],
    keys: Mapping[str, np.ndarray] | None = None,
) -> None:
    results = {}
    for name in dict.fromkeys(group.spec.task for group in groups):
        items = sorted((_item(group) for group in groups if group.spec.task == name), key=lambda one: one.item)
        task, rows = tasks[name], _digest((keys or {}).get(name))
        results[name] = _Results(
            env=task.env, size=sizes[name], config=config_digest(task), rows=rows, items=items
        ).model_dump()
    write_atomically(path, to_json({"format": FORMAT, "tasks": results}, indent=2))


def locate(given: str) -> Path:
    """The file, or that of an evaluation's folder: where results go, or else in a job's working folder."""
    if is_url(given):
        path = durable(given) if given.endswith(".json") else durable(given) / FILE
        refresh(path.parent)  # or this host's copy could be of an earlier evaluation there
        fetch_file(path)
        return path
    path = durable(given) if os.path.exists(durable(given)) else Path(given)
    return path / FILE if os.path.isdir(path) else path


def read_pass_rates(
    file: Path, name: str, task: Task, size: int | None, warn: Callable[[str], None], keys: np.ndarray | None = None
) -> dict[int, float]:
    """The rate of each row of the task that has one."""
    key, path = f"tasks.{name}.select.pass_rates", shown(file)
    if size is None:
        raise InputError(f"tasks.{name}.select: {task.env} is no data set, so it has no rows to choose from")
    try:
        tasks = dict(read_versioned(file)["tasks"])
        if name not in tasks:
            raise InputError(f"{key}: {path} is of task {', '.join(tasks)}, not of {name}")
        results = _Results.model_validate(tasks[name])
    except OSError as error:
        raise InputError(f"{key}: {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{key}: {path} is not the {FILE} of a `rollmesh eval`") from None
    if (results.env, results.size) != (task.env, size):
        raise InputError(
            f"{key}: {path} is of {results.size} rows of {results.env}, and task {name} has {size} of {task.env}"
        )
    if results.rows and keys is not None and results.rows != _digest(keys):
        raise InputError(f"{key}: the rows of task {name} have changed or moved since {path} was measured")
    if results.config not in (None, config_digest(task)):
        warn(f"{path} was measured with another tasks.{name}.config; its rows are taken to be the same")
    return {item.item: item.pass_rate for item in results.items if item.pass_rate is not None}


def _item(group: Group) -> _Item:
    episodes, successes = len(group.episodes), sum(episode.success for episode in group.episodes)
    rate = successes / episodes if episodes else None
    return _Item(item=group.spec.item, pass_rate=rate, episodes=episodes, successes=successes, dropped=group.dropped)


def _digest(keys: np.ndarray | None) -> str | None:
    return None if keys is None else hashlib.sha256(keys.tobytes()).hexdigest()[:16]
