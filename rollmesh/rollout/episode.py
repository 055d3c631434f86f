"""The episode loop: the model and an environment take turns. A user's own agent is such an environment too."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, runtime_checkable

from rollmesh.config import Task
from rollmesh.errors import Fault
from rollmesh.replies.reader import Reply
from rollmesh.rollout.chat import Chat, ContextFull
from rollmesh.rollout.conversation import Conversation
from rollmesh.rollout.history import History
from rollmesh.rollout.timeline import Timeline
from rollmesh.types import Asked, Episode, Observation, Outcome, Progress, ResetResult, Stop, Transcript, Turn
from rollmesh.web.openai.response import overflowed, refused
from rollmesh.web.server import Refusal

_NO_OUTCOME = Outcome(Observation(""))
_GIVEN_UP = Refusal(499, "request_given_up", "it did not wait")


class Session(Protocol):
    """One episode's environment, wherever it lives. Every method may raise `Fault`."""

    async def reset(self, seed: int, progress: Progress | None = None) -> ResetResult: ...
    async def step(self, reply: str) -> Outcome: ...
    async def finish(self) -> Outcome | None: ...
    async def close(self) -> None: ...

    async def score_group(
        self, seed: int, episodes: Sequence[Transcript], progress: Progress | None = None
    ) -> list[Outcome | None]:
        """In place of an episode: new final scorings for those of a group."""


@runtime_checkable
class Watched(Protocol):
    """A `Session` that can tell when a user's own agent stops waiting for a reply."""

    async def given_up(self) -> bool:
        """Waits until the agent has left the request that was shown, or for False until that has its answer."""


class Dialogue(Protocol):
    """What turns observations into calls of the chat client. `asked` is the last one's request, where it had any."""

    asked: Asked | None

    async def reply(self, observation: Observation) -> str: ...

    def settle(self, outcome: Outcome) -> bool:
        """Whether the last reply was a turn. If not, it has left no call behind."""


class Attempt:
    """One try at an episode. After a fault it still tells how far the episode got."""

    def __init__(self, task: Task, chat: Chat) -> None:
        self.task = task
        self.chat = chat
        self.opening = ResetResult(Observation(""))
        self.turns: list[Turn] = []
        self.timeline = Timeline()
        self._acting: Turn | None = None
        self._scoring = False

    async def play(
        self, session: Session, item: int, max_turns: int | None = None, progress: Progress | None = None
    ) -> Episode:
        opening = self.opening = await self.timeline.opened(session.reset(item, progress))
        # The budget is checked between calls and cuts none short, or an endpoint that hangs would be scored. Only the
        # environment's own steps count against it: all else waits for other episodes, new weights or restarts.
        budget = self.task.timeouts.episode
        observation, stop = opening.observation, Stop.TURN_LIMIT
        task, chat = self.task, self.chat
        dialogue: Dialogue = Conversation(task, chat) if observation.request else History(task, chat, opening)
        self._note_shown(observation)
        while len(self.turns) < (max_turns or task.max_turns):
            if self.turns and budget < 0:
                stop = Stop.TIME_LIMIT
                break
            try:
                with self.timeline.phase("generating"):
                    replying = dialogue.reply(observation)
                    if observation.request and isinstance(session, Watched):
                        replying = _unless_given_up(replying, session)
                    reply = await replying
            except ContextFull:
                stop = Stop.CONTEXT_LIMIT
                break
            acting = Turn(reply if isinstance(reply, Reply) else str(reply), _NO_OUTCOME, dialogue.asked)
            self._acting = acting if len(chat.calls) > len(self.turns) else None  # a refusal is no action
            with self.timeline.phase("stepping"):
                outcome = await session.step(reply)
            budget -= self.timeline.spans[-1].seconds if outcome.seconds is None else outcome.seconds
            self._acting, observation = None, outcome.observation
            if dialogue.settle(outcome):
                self.turns.append(Turn(acting.reply, outcome, acting.asked))
            self._note_shown(observation)
            if outcome.done:
                stop = Stop.CONTEXT_LIMIT if overflowed(reply) else Stop.DONE
                break
        self._scoring = True
        with self.timeline.phase("scoring"):
            final = await session.finish()
        return self._episode(self.turns, stop, final)

    @property
    def actions(self) -> tuple[str, ...] | None:
        """Every reply up to the one that the environment is acting on; None if it is acting on none."""
        return tuple(turn.reply for turn in [*self.turns, self._acting]) if self._acting else None

    @property
    def suspects(self) -> tuple[str, ...] | None:
        """The replies that may have caused a fault: its `actions`, or all of them during the final scoring."""
        return tuple(turn.reply for turn in self.turns) if self._scoring else self.actions

    def as_failure(self, cause: str) -> Episode:
        """The episode as lost through its replies, with the rewards that it earned before."""
        crash = Outcome(Observation(""), done=True, valid=False, info={"crash": cause})
        if not self._acting:
            return self._episode(self.turns, Stop.CRASH, crash)
        return self._episode([*self.turns, replace(self._acting, outcome=crash)], Stop.CRASH)

    def _note_shown(self, observation: Observation) -> None:
        """What is kept is what the next turn answers, without the request, which repeats all the history."""
        if not observation.request:
            return
        shown = replace(observation, request=None)
        if self.turns:
            self.turns[-1] = replace(self.turns[-1], outcome=replace(self.turns[-1].outcome, observation=shown))
        else:
            self.opening = replace(self.opening, observation=shown)

    def _episode(self, turns: Sequence[Turn], stop: Stop, final: Outcome | None = None) -> Episode:
        return Episode(self.opening, tuple(self.chat.calls), tuple(turns), stop, final, tuple(self.timeline.spans))


async def _unless_given_up(replying: Awaitable[str], session: Watched) -> str:
    """Cancelling the reply aborts its sampling and leaves no call. A refusal that nobody hears takes its place."""

    async def watch() -> None:
        with suppress(Fault):  # the step that follows will meet it too
            if await session.given_up():
                deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watching = asyncio.create_task(watch())
            try:
                return await replying
            finally:
                watching.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        return refused(_GIVEN_UP)
