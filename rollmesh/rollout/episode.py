"""The episode loop: the default agent, which lets the model and an environment take turns."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from rollmesh.config import Task
from rollmesh.rollout.chat import Chat, ContextFull
from rollmesh.rollout.history import complete_truncating
from rollmesh.rollout.render import Message
from rollmesh.rollout.timeline import Timeline
from rollmesh.types import Episode, Observation, Opening, Outcome, Stop, Turn


class Session(Protocol):
    """One episode's environment, wherever it lives. Every method may raise `Fault`."""

    async def reset(self, seed: int) -> Opening: ...
    async def step(self, reply: str) -> Outcome: ...
    async def finish(self) -> Outcome | None: ...
    async def close(self) -> None: ...


class Attempt:
    """One try at an episode. After a fault it still tells how far the episode got."""

    def __init__(self, task: Task, chat: Chat) -> None:
        self.task = task
        self.chat = chat
        self.opening = Opening(Observation(""))
        self.turns: list[Turn] = []
        self.acting: str | None = None
        self.timeline = Timeline()

    async def play(self, session: Session, item: int, max_turns: int | None = None) -> Episode:
        opening = self.opening = await self.timeline.opened(session.reset(item))
        # The budget is checked between calls and cuts none short, or an endpoint that hangs would be scored. Replies do
        # not count against it: they wait for other episodes, for new weights and for replicas that restart.
        deadline = time.monotonic() + self.task.timeouts.episode
        messages = opening_messages(opening)
        prefix = self.task.reply_prefix or opening.reply_prefix
        kept, truncation = len(messages), self.task.truncation
        truncates = opening.truncates if truncation is None else truncation == "left"
        stop = Stop.TURN_LIMIT
        for _ in range(max_turns or self.task.max_turns):
            if self.turns and time.monotonic() > deadline:
                stop = Stop.TIME_LIMIT
                break
            messages = _with_recent_images(messages, self.task.images.keep)
            asked = time.monotonic()
            try:
                with self.timeline.phase("generating"):
                    if truncates:
                        message = await complete_truncating(self.chat, messages, kept, prefix, opening.tools)
                    else:
                        message = await self.chat.complete(messages, prefix, opening.tools)
            except ContextFull:
                stop = Stop.CONTEXT_LIMIT
                break
            deadline += time.monotonic() - asked
            message = replace(message, suffix=self.task.reply_suffix)
            reply = self.acting = message.content + message.sampled_text + message.suffix
            with self.timeline.phase("stepping"):
                outcome = await session.step(reply)
            self.acting = None
            self.turns.append(Turn(reply, outcome))
            if outcome.done:
                stop = Stop.DONE
                break
            messages += [message, _shown(outcome.observation)]
        with self.timeline.phase("scoring"):
            final = await session.finish()
        return self._episode(self.turns, stop, final)

    @property
    def actions(self) -> tuple[str, ...] | None:
        """Every reply up to the one that the environment is acting on; None if it is acting on none."""
        return None if self.acting is None else (*(turn.reply for turn in self.turns), self.acting)

    def as_failure(self, cause: str) -> Episode:
        """The episode as lost through the action that crashed it. Rewards earned before that stand."""
        crash = Outcome(Observation(""), done=True, valid=False, info={"crash": cause})
        return self._episode([*self.turns, Turn(self.acting or "", crash)], Stop.CRASH)

    def _episode(self, turns: Sequence[Turn], stop: Stop, final: Outcome | None = None) -> Episode:
        return Episode(self.opening, tuple(self.chat.calls), tuple(turns), stop, final, tuple(self.timeline.spans))


def opening_messages(opening: Opening) -> list[Message]:
    system = [Message("system", opening.system_prompt)] if opening.system_prompt else []
    return [*system, _shown(opening.observation)]


def _shown(observation: Observation) -> Message:
    return Message(observation.role, observation.text, images=tuple(observation.images))


def _with_recent_images(messages: Sequence[Message], keep: int | None) -> list[Message]:
    """All but the last `keep` images leave the context. Their messages' text stays."""
    extra = sum(len(message.images) for message in messages) - keep if keep else 0
    kept = []
    for message in messages:
        gone = min(max(extra, 0), len(message.images))
        kept.append(replace(message, images=(None,) * gone + message.images[gone:]) if gone else message)
        extra -= gone
    return kept
