"""Multi-turn reinforcement learning for agents in slow, scarce and unreliable environments."""

import importlib
from typing import TYPE_CHECKING, Any

from rollmesh import old_names

old_names.install()  # before any module that has some

from rollmesh.errors import EnvFault, InputError, RunError
from rollmesh.harness.env import Env
from rollmesh.harness.rules import Rules
from rollmesh.types import Observation, Outcome

if TYPE_CHECKING:
    from rollmesh.api import evaluate, train
    from rollmesh.config import load_config

__all__ = [
    "Env",
    "EnvFault",
    "InputError",
    "Observation",
    "Outcome",
    "Rules",
    "RunError",
    "evaluate",
    "load_config",
    "train",
]
_IMPORTED_WHEN_USED = {"train": "rollmesh.api", "evaluate": "rollmesh.api", "load_config": "rollmesh.config"}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_WHEN_USED:
        raise AttributeError(f"module 'rollmesh' has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_WHEN_USED[name]), name)
