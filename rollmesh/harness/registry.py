"""Finds an environment's class, and asks it what the run needs to know beforehand."""

import copy
import operator
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollmesh.config import Task
from rollmesh.config.compat.grl import env_config
from rollmesh.config.compat.grl_entry import AGENT_KEY, AGENT_PREFIX
from rollmesh.config.compat.vagen import own_config, seeds_of
from rollmesh.config.explain import nearest
from rollmesh.config.load import merge_settings
from rollmesh.config.schema import Machine
from rollmesh.errors import InputError
from rollmesh.harness import vagen
from rollmesh.harness.env import Env
from rollmesh.harness.rules import Rules
from rollmesh.harness.tagged_actions import Agent, with_agent
from rollmesh.utils.functions import load
from rollmesh.utils.redaction import describe

BUILT_IN = {
    "agentgym": "rollmesh.envs.agentgym.env:AgentGym",
    "bird": "rollmesh.envs.text.bird:Bird",
    "blocksworld": "rollmesh.envs.text.blocksworld:Blocksworld",
    "dataset": "rollmesh.envs.dataset:Dataset",
    "gsm8k": "rollmesh.envs.text.gsm8k:Gsm8k",
    "gymnasium": "rollmesh.envs.gymnasium.env:Gymnasium",
    "incident": "rollmesh.envs.incident.env:Incident",
    "incident_commander": "rollmesh.envs.incident.commander:IncidentCommander",
    "maze": "rollmesh.envs.maze:Maze",
    "miniwob": "rollmesh.envs.miniwob.env:MiniWoB",
    "openenv": "rollmesh.envs.openenv.env:OpenEnv",
    "reasoning_gym": "rollmesh.envs.reasoning_gym:ReasoningGym",
    "sokoban": "rollmesh.envs.text.sokoban:Sokoban",
    "terminal": "rollmesh.envs.terminal.env:Terminal",
    "tetris": "rollmesh.envs.text.tetris:Tetris",
    "textarena": "rollmesh.envs.textarena:TextArena",
    "webshop": "rollmesh.envs.text.webshop:WebShop",
    "waa": "rollmesh.envs.waa.env:WAADesktop",
    "WAADesktop": "rollmesh.envs.waa.env:WAADesktop",
}
ENTRY_POINT_GROUP = "rollmesh.envs"
_PROMPT_KEYS = "system_prompt", "reply_suffix", "truncation"


@cache
def find_env(name: str) -> type[Env]:
    """The class for a built-in name, an entry point, a name in VAGEN's registry or `module:Class`.

    The current folder is searched too. `Rules` get the agent layer, as does any environment after `agent/`. A function
    is a user's own agent.
    """
    if name.startswith(AGENT_PREFIX):
        if (inner := find_env(name.removeprefix(AGENT_PREFIX))).prompts_itself:
            raise InputError(f"environment {name!r}: the agent layer is for environments, and this is an agent")
        return with_agent(inner)
    target = name if ":" in name else BUILT_IN.get(name)
    if target is None:
        plugins = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
        if name not in plugins:
            plugins |= vagen.registered()
        if name not in plugins and "." not in name:
            raise InputError(f"unknown environment {name!r}{nearest(name, BUILT_IN | plugins)} (or give module:Class)")
        target = plugins.get(name, name)
    found = load(target if ":" in target else ":".join(target.rsplit(".", 1)), "environment")
    if callable(found) and not isinstance(found, type):
        from rollmesh.harness.function_agent import as_env  # brings a web server

        return as_env(name, found)
    if isinstance(found, type) and vagen.is_gym_image_env(found):
        return vagen.adapted(found)
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise InputError(f"environment {name!r} is not a subclass of rollmesh.Env")
    base, required = (Rules, ("start", "act")) if issubclass(found, Rules) else (Env, ("reset", "step"))
    for method in required:
        if getattr(found, method) is getattr(base, method):
            raise InputError(f"environment {name!r} has no {method} method")
    return with_agent(found) if base is Rules else found


def size_of(name: str, task: Task) -> int | None:
    def ask() -> int | None:
        if AGENT_KEY in task.config and not issubclass(find_env(task.env), Agent):
            raise ValueError(f"{AGENT_KEY} is for the agent layer; to add that, give agent_type in place of env")
        for key in _PROMPT_KEYS if find_env(task.env).prompts_itself else ():
            if getattr(task, key):
                raise ValueError(f"{key} cannot apply to your own agent, which writes its messages itself")
        size = find_env(task.env).size(own_config(task.config))
        if size is None and len(seeds := seeds_of(task.config)) > 1:
            return len(seeds)
        if size is not None and operator.index(size) < 1:
            raise ValueError(f"size() is {size}, so there is nothing to play")
        return None if size is None else int(size)

    return _asking(name, ask)


def evaluation_size(task: Task) -> int:
    """How many of the task's last rows are for evaluation alone; 0 leaves the split to `holdout`."""
    return int(find_env(task.env).evaluation_size(own_config(task.config)) or 0)


def row_ids(name: str, task: Task) -> Iterable[str] | None:
    ids = _asking(name, lambda: find_env(task.env).row_ids(own_config(task.config)))
    return None if ids is None else map(str, ids)


def row_prompts(name: str, task: Task) -> Iterable[str] | None:
    return _asking(name, lambda: find_env(task.env).row_prompts(own_config(task.config)))


def data_files(name: str, task: Task) -> list[Path]:
    return _asking(name, lambda: list(find_env(task.env).data_files(own_config(task.config))))


def reads_calls(name: str, task: Task) -> bool:
    return _asking(name, lambda: find_env(task.env).reads_calls(own_config(task.config)))


def same_rows(task: Task, size: int, trained: Task) -> bool:
    """Whether a task of this size may read the rows that another is trained on.

    Nobody knows which of an environment's settings choose its rows, so an equal size counts as the same rows, unless
    the task's settings differ and it is held out whole.
    """
    if task.env != trained.env or task.config == trained.config:
        return task.env == trained.env
    alike = env_config(own_config(task.config)) == env_config(own_config(trained.config))
    if seeds_of(task.config) and find_env(task.env).size(own_config(task.config)) is None:
        return alike and seeds_of(task.config) == seeds_of(trained.config)
    try:
        return alike or (task.holdout < 1 and size_of("", trained) == size)
    except InputError:  # an evaluation needs no training data
        return False


def seed_for(task: Task, item: int) -> int:
    """The seed to reset with. A VAGEN entry's seeds are the rows of an environment that has none of its own."""
    seeds = seeds_of(task.config)
    if not seeds or find_env(task.env).size(own_config(task.config)) is not None:
        return item
    return seeds[item % len(seeds)]


def with_turn_limit(name: str, task: Task) -> Task:
    """The task with the environment's own limit on turns, unless it sets one, and with the time that that needs."""

    def with_time() -> Task:
        least = find_env(task.env).least_timeouts(own_config(task.config))
        raised = {key: float(seconds) for key, seconds in least.items() if seconds > getattr(task.timeouts, key)}
        return task.model_copy(update={"timeouts": task.timeouts.model_copy(update=raised)}) if raised else task

    def ask() -> Task:
        task = with_time()
        if "max_turns" in task.model_fields_set:
            return task
        if (limit := find_env(task.env).turn_limit(own_config(task.config))) is None:
            return task
        if operator.index(limit) < 1:
            raise ValueError(f"turn_limit() is {limit}, so there is nothing to play")
        # It still counts as unset, so that a stored config goes on following the environment's.
        return Task.model_construct(task.model_fields_set, **dict(task, max_turns=int(limit)))

    return _asking(name, ask)


def machines_of(name: str, task: Task) -> list[Machine]:
    """The task's machines, each with its whole environment config and its `settle` filled in."""

    def ask() -> list[Machine]:
        env, config = find_env(task.env), own_config(task.config)
        machines = task.machines or [Machine.model_validate(item) for item in env.machines(config)]
        machines = [
            machine.model_copy(update={"config": merge_settings(config, machine.config)}) for machine in machines
        ]
        if task.machines and (real := env.identify([copy.deepcopy(machine.config) for machine in machines])):
            machines = [
                _as(Machine.model_validate(item), machine) for item, machine in zip(real, machines, strict=True)
            ]
        if len({machine.name for machine in machines}) < len(machines):
            raise ValueError("two machines have the same name")
        return [
            machine.model_copy(update={"settle": task.timeouts.step}) if machine.settle is None else machine
            for machine in machines
        ]

    return _asking(name, ask)


def _as(real: Machine, listed: Machine) -> Machine:
    return Machine(
        name=real.name,
        settle=real.settle if listed.settle is None else listed.settle,
        restore=listed.restore or real.restore,
        config=merge_settings(listed.config, real.config),
    )


def _asking(name: str, ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except ValidationError as error:
        problem = error.errors()[0]
        parts = f"task {name}", ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        raise InputError(": ".join(filter(None, parts))) from None
    except Exception as error:
        raise InputError(f"task {name}: {describe(error)}") from None
