"""The default agent: one conversation, which grows by a reply and an observation each turn, and may forget."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rollmesh.config import Task
from rollmesh.rollout.chat import Chat, ContextFull
from rollmesh.rollout.render import Message
from rollmesh.types import Asked, Observation, Opening, Outcome

_TURN = 2  # messages: a reply, and the observation that answers it


class History:
    """The dialogue with an environment."""

    asked: Asked | None = None

    def __init__(self, task: Task, chat: Chat, opening: Opening) -> None:
        self._task, self._chat, self._opening = task, chat, opening
        self._messages = opening_messages(opening)[:-1]
        self._kept = len(self._messages) + 1

    async def reply(self, observation: Observation) -> str:
        task, opening = self._task, self._opening
        messages = with_recent_images([*self._messages, _shown(observation)], task.images.keep)
        prefix = task.reply_prefix or opening.reply_prefix
        if opening.truncates if task.truncation is None else task.truncation == "left":
            message = await complete_truncating(self._chat, messages, self._kept, prefix, opening.tools)
        else:
            message = await self._chat.complete(messages, prefix, opening.tools)
        self._messages = [*messages, replace(message, suffix=task.reply_suffix) if task.reply_suffix else message]
        return self._messages[-1].text

    def settle(self, outcome: Outcome) -> bool:
        return True


async def complete_truncating(
    chat: Chat, messages: list[Message], kept: int, prefix: str, tools: Sequence[Mapping[str, Any]] | None
) -> Message:
    """The next reply, after removing turns from `messages` until it has room for all its tokens.

    The first `kept` messages and the latest turn always stay.
    """
    while len(messages) > kept + _TURN:
        if not chat.cramped(messages, prefix, tools):
            with suppress(ContextFull):  # from a server, which alone knows its limit
                return await chat.complete(messages, prefix, tools)
        del messages[kept : kept + _TURN]
    return await chat.complete(messages, prefix, tools)


def opening_messages(opening: Opening) -> list[Message]:
    system = [Message("system", opening.system_prompt)] if opening.system_prompt else []
    return [*system, _shown(opening.observation)]


def _shown(observation: Observation) -> Message:
    return Message(observation.role, observation.text, images=tuple(observation.images))


def with_recent_images(messages: Sequence[Message], keep: int | None) -> list[Message]:
    """All but the last `keep` images leave the context. Their messages' text stays."""
    if not keep:
        return list(messages)
    extra = sum(len(message.images) for message in messages) - keep
    kept = []
    for message in messages:
        gone = min(max(extra, 0), len(message.images))
        kept.append(replace(message, images=(None,) * gone + message.images[gone:]) if gone else message)
        extra -= gone
    return kept
