"""The interface of a game or a data set that the agent layer plays."""

from collections.abc import Mapping
from typing import Any, ClassVar

from rollmesh.harness.env import Env
from rollmesh.types import Observation, Outcome
from rollmesh.utils.shutdown import in_thread


class Rules(Env):
    """Takes one action at a time, and knows nothing of prompts, tags or turns. Only `start` and `act` are required.

    `start`, `act` and `release` may block: each call gets a thread of its own. The constructor should be quick and
    raise on a bad config, since it is also called before a run. `size`, `checks` and the rest are those of `Env`.
    """

    agent_defaults: ClassVar[Mapping[str, Any]] = {}
    """Prompts and limits for the keys that a task's `agent_config` leaves out."""

    splits_answer: ClassVar[bool] = True
    """False makes a whole answer one action, whatever separators it holds."""

    counts_invalid: ClassVar[bool] = False
    """True makes an invalid action use up one of the episode's actions too."""

    acts_at_once: ClassVar[bool] = False
    """True promises that `act` never blocks, which saves it the thread."""

    action_budget: int | None = None
    """The most actions that the agent can take in an episode. Set before `check` and `start`."""

    def check(self) -> None:
        """Raise if no episode can be played with this config. Called before a run, and may be slow."""

    def start(self, seed: int) -> Observation:
        """The first state. With a `size`, the seed is a row index."""
        raise NotImplementedError

    def act(self, action: str) -> Outcome:
        """The state after one action. `valid=False` costs the format penalty."""
        raise NotImplementedError

    def instructions(self) -> str:
        """What the prompt cannot know, such as the configured symbols. It follows the prompt. Asked after `start`."""
        return ""

    def release(self) -> None:
        """Free what the episode used. Always called, also while an `act` that timed out is still at work."""

    async def reset(self, seed: int) -> Observation:
        return await in_thread(lambda: self.start(seed))

    async def step(self, reply: str) -> Outcome:
        return self.act(reply) if self.acts_at_once else await in_thread(lambda: self.act(reply))

    async def close(self) -> None:
        await in_thread(self.release)
