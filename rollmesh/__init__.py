"""Multi-turn reinforcement learning for agents in slow, scarce and unreliable environments."""

from rollmesh.envs.base import Env
from rollmesh.envs.text.rules import Rules
from rollmesh.errors import EnvFault
from rollmesh.types import Observation, Outcome

__all__ = ["Env", "EnvFault", "Observation", "Outcome", "Rules"]
