"""The interface of an environment."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from rollmesh.types import Observation, Outcome, Progress, Transcript

Check = tuple[str, str | None, str]
"""What was checked, the problem if there is one, and its remedy."""


class Env:
    """One instance plays one episode. Only `reset` and `step` are required.

    An exception, a timeout or a non-finite reward is a fault: the episode is retried and never scored.
    """

    truncates: ClassVar[bool] = False
    """Whether the oldest turns leave a full context, unless the task sets `truncation`."""

    prompts_itself: ClassVar[bool] = False
    """True only for what rollmesh makes of a user's own agent, whose observations are chat requests."""

    introduces_tools: ClassVar[bool] = False
    """Whether its `tools` are described in the system prompt, where the chat template has no place for them."""

    training_progress: Progress = Progress()
    """The step that this episode is played for, as a curriculum needs it. It is set before `reset`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    async def reset(self, seed: int) -> Observation | list[Mapping[str, Any]]:
        """Start the episode that this seed stands for. With a `size`, the seed is a row index.

        It may open with a list of chat messages. A last one of the assistant's is the start of the first reply.
        """
        raise NotImplementedError

    async def step(self, reply: str) -> Outcome:
        """Act on the task's reply prefix, the sampled text and the task's reply suffix."""
        raise NotImplementedError

    async def finish(self) -> Outcome | None:
        """Final scoring, added to the steps' rewards. Called once, also when a limit cut the episode."""
        return None

    async def score_group(self, seed: int, episodes: Sequence[Transcript]) -> Sequence[Outcome | None]:
        """Score a group's episodes beside each other, on an instance that has not been reset.

        Each outcome takes the place of that episode's final scoring. None drops the episode.
        """
        return [episode.final or Outcome(Observation("")) for episode in episodes]

    def scores_groups(self) -> bool:
        """Whether `score_group` is called. Asked after `reset`."""
        return type(self).score_group is not Env.score_group

    async def close(self) -> None:
        """Free what the episode used. Always called."""

    def system_prompt(self) -> str | None:
        """Asked after `reset`, unless the task has a system prompt of its own."""
        return None

    def reply_prefix(self) -> str:
        """The start of each reply, unless the task has a `reply_prefix` of its own. Asked after `reset`."""
        return ""

    def tools(self) -> Sequence[Mapping[str, Any]] | None:
        """JSON schemas for the chat template, asked after `reset`."""
        return None

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int | None:
        """The number of rows, where the environment is a data set."""
        return None

    @classmethod
    def evaluation_size(cls, config: Mapping[str, Any]) -> int | None:
        """How many of the last rows are the held-out ones, where the data comes split. It replaces `holdout`."""
        return None

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> Iterable[str] | None:
        """A text for each row, such as its question, by which it keeps its side of the split when the data changes."""
        return None

    @classmethod
    def row_prompts(cls, config: Mapping[str, Any]) -> Iterable[str] | None:
        """Each row's question, as a user's message. A demonstration that asks a held-out one is not imitated."""
        return None

    @classmethod
    def data_files(cls, config: Mapping[str, Any]) -> Sequence[Path]:
        """The files that its rows come from. After an edit of one, `rollmesh.train` starts a new run."""
        return ()

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int | None:
        """The turns that an episode may take, unless the task sets `max_turns`."""
        return None

    @classmethod
    def reads_calls(cls, config: Mapping[str, Any]) -> bool:
        """Whether it leaves the reading of tool calls to rollmesh, so that a model with an unknown form is refused."""
        return False

    @classmethod
    def least_timeouts(cls, config: Mapping[str, Any]) -> Mapping[str, float]:
        """Seconds to which the task's `timeouts` are raised, where the environment keeps longer limits of its own."""
        return {}

    @classmethod
    def machines(cls, config: Mapping[str, Any]) -> Sequence[str | Mapping[str, Any]]:
        """The machines that this config uses, as in a task's `machines`, which takes precedence."""
        return ()

    @classmethod
    def identify(cls, configs: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]] | None:
        """Given the config of each machine that a task lists, say which machine each really is.

        The name replaces the task's, so that one machine has one lock whatever people call it. `settle` and `restore`
        apply where the task gives none.
        """
        return None

    @classmethod
    async def probe(cls, config: Mapping[str, Any]) -> bool | None:
        """Raise, or return False, if the machine is not fit for an episode. Asked after an unclean release."""
        return None

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        """Findings for `rollmesh doctor`. No lease is held, so look without changing anything."""
        return []
