"""The default agent: one conversation, which grows by a reply and an observation each turn, and may forget."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from rollmesh.config import Task
from rollmesh.rollout.chat import Chat, ContextFull
from rollmesh.rollout.fitting import as_users
from rollmesh.rollout.render import Message
from rollmesh.types import Asked, Observation, Outcome, ResetResult
from rollmesh.web.openai.tools import introduce


class History:
    """The dialogue with an environment."""

    asked: Asked | None = None

    def __init__(self, task: Task, chat: Chat, opening: ResetResult) -> None:
        self._task, self._chat, self._opening = task, chat, opening
        self._messages: list[Message] = []
        self._kept = 0  # the messages of the opening, once that is shown

    async def reply(self, observation: Observation) -> str:
        task, opening = self._task, self._opening
        messages, tools = next_messages(task, opening, self._messages, observation, self._chat.takes_tools)
        prefix = (task.reply_prefix or opening.reply_prefix) if self._messages else opening_prefix(task, opening)
        self._kept = self._kept or len(messages)
        if opening.truncates if task.truncation is None else task.truncation == "left":
            message = await complete_truncating(self._chat, messages, self._kept, prefix, tools)
        else:
            message = await self._chat.complete(messages, prefix, tools)
        self._messages = [*messages, replace(message, suffix=task.reply_suffix) if task.reply_suffix else message]
        return self._chat.reader.reply(self._messages[-1].text)

    def settle(self, outcome: Outcome) -> bool:
        return True


def next_messages(
    task: Task, opening: ResetResult, history: Sequence[Message], observation: Observation, takes_tools: bool
) -> tuple[list[Message], Sequence[Mapping[str, Any]] | None]:
    """The history with an observation added, and the tools to give the chat template."""
    messages = [*history, *map(_shown, observation.messages)] if history else opening_messages(opening)
    tools = opening.tools
    if opening.introduces_tools and not takes_tools:
        messages, tools = in_plain_text(messages, None if history else tools), None
    return with_recent_images(messages, task.images.keep), tools


def opening_prefix(task: Task, opening: ResetResult) -> str:
    return opening.prefill or task.reply_prefix or opening.reply_prefix


async def complete_truncating(
    chat: Chat, messages: list[Message], kept: int, prefix: str, tools: Sequence[Mapping[str, Any]] | None
) -> Message:
    """The next reply, after removing turns from `messages` until it has room for all its tokens.

    The first `kept` messages and the latest turn always stay.
    """
    while len(replies := [at for at in range(kept, len(messages)) if messages[at].role == "assistant"]) > 1:
        if not chat.near_context_limit(messages, prefix, tools):
            with suppress(ContextFull):  # from a server, which alone knows its limit
                return await chat.complete(messages, prefix, tools)
        del messages[kept : replies[1]]
    return await chat.complete(messages, prefix, tools)


def opening_messages(opening: ResetResult) -> list[Message]:
    system = [Message("system", opening.system_prompt)] if opening.system_prompt else []
    return [*system, *map(_shown, opening.observation.messages)]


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


def in_plain_text(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None) -> list[Message]:
    """For a chat template that knows no tools, and would drop them and their calls without a word."""
    introduction, plain = introduce(tools) if tools else "", []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            plain += as_users(list(run))
        else:
            plain += [Message(message.role, message.text) if message.tool_calls else message for message in run]
    if introduction and plain[0].role == "system":
        return [replace(plain[0], content=f"{plain[0].content}\n\n{introduction}"), *plain[1:]]
    return [Message("system", introduction), *plain] if introduction else plain
