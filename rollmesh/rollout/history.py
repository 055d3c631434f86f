"""Left truncation: an episode that outgrows the context forgets its oldest turns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollmesh.rollout.chat import Chat, ContextFull
from rollmesh.rollout.render import Message

_TURN = 2  # messages: a reply, and the observation that answers it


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
