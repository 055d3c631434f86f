"""Finds an environment's class, and asks it what the run needs to know beforehand."""

import importlib
import operator
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from pydantic import ValidationError

from rollmesh.config import Task
from rollmesh.config.explain import nearest
from rollmesh.config.load import merge_settings
from rollmesh.config.schema import Machine
from rollmesh.envs.base import Env
from rollmesh.errors import InputError, describe

BUILT_IN = {"maze": "rollmesh.envs.maze:Maze"}
ENTRY_POINT_GROUP = "rollmesh.envs"


@cache
def find_env(name: str) -> type[Env]:
    """The class for a built-in name, an entry point or `module:Class`. The current folder is searched too."""
    target = name if ":" in name else BUILT_IN.get(name)
    if target is None:
        plugins = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
        if name not in plugins:
            raise InputError(f"unknown environment {name!r}{nearest(name, BUILT_IN | plugins)} (or give module:Class)")
        target = plugins[name]
    module, _, attribute = target.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = operator.attrgetter(attribute)(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load environment {name!r}: {describe(error)}") from None
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise InputError(f"environment {name!r} is not a subclass of rollmesh.Env")
    for method in ("reset", "step"):
        if getattr(found, method) is getattr(Env, method):
            raise InputError(f"environment {name!r} has no {method} method")
    return found


def size_of(name: str, task: Task) -> int | None:
    def ask() -> int | None:
        size = find_env(task.env).size(task.config)
        if size is not None and operator.index(size) < 1:
            raise ValueError(f"size() is {size}, so there is nothing to play")
        return None if size is None else int(size)

    return _asking(name, ask)


def machines_of(name: str, task: Task) -> list[Machine]:
    """The task's machines, each with its whole environment config and its `settle` filled in."""

    def ask() -> list[Machine]:
        machines = task.machines or [Machine.model_validate(item) for item in find_env(task.env).machines(task.config)]
        if len({machine.name for machine in machines}) < len(machines):
            raise ValueError("two machines have the same name")
        return [
            Machine(
                name=machine.name,
                settle=task.timeouts.step if machine.settle is None else machine.settle,
                config=merge_settings(task.config, machine.config),
            )
            for machine in machines
        ]

    return _asking(name, ask)


def _asking(name: str, ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"task {name}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except Exception as error:
        raise InputError(f"task {name}: {describe(error)}") from None
