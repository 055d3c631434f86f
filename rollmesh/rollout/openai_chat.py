"""The chat client for an OpenAI-compatible server. It deals in text, so its calls hold no tokens to train on."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollmesh.errors import Fault
from rollmesh.replies.calls import ToolCall
from rollmesh.rollout.chat import Chat, Options
from rollmesh.rollout.openai_client import OpenAIClient
from rollmesh.rollout.render import Message
from rollmesh.rollout.schedule import derive_seed
from rollmesh.types import BASE_VERSION, IMAGE_GONE, IMAGE_PLACE, Call, GroupSpec

_NO_ANSWER = "(see above)"
_THINK, _THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class _Reply(Message):
    """`calling` is the message as the server gave it, if it calls tools."""

    calling: Mapping[str, Any] | None = None


class OpenAIChat(Chat):
    def __init__(self, server: OpenAIClient, spec: GroupSpec, member: int) -> None:
        self.calls, self.retried_errors = [], []
        self._server, self._spec, self._member = server, spec, member

    @property
    def takes_tools(self) -> bool:
        return True

    def check_tools(self) -> None:
        """The server reads the calls."""

    def restate(self, reply: Message, text: str) -> Message:
        return reply if reply.text == text else Message(reply.role, text)

    def retract(self) -> None:
        self.calls.pop()

    def near_context_limit(
        self, messages: Sequence[Message], prefix: str, tools: Sequence[Mapping[str, Any]] | None
    ) -> bool:
        """Only the server knows, and says so by refusing."""
        return False

    async def complete(
        self,
        messages: Sequence[Message],
        prefix: str = "",
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Options | None = None,
    ) -> Message:
        spec, chat, room = self._spec, self._history(messages), (options or Options()).within(self._spec.max_tokens)
        if prefix and self._server.prefills:
            chat.append({"role": "assistant", "content": prefix})
        elif prefix:
            chat.append({"role": "user", "content": f"Begin your reply with exactly: {prefix}"})
            room += len(prefix.split()) + len(prefix) // 4  # a guess at the tokens that it takes to say so
        request: dict[str, Any] = {"messages": chat, "temperature": spec.temperature}
        if options and options.stop:
            request["stop"] = list(options.stop)
        if options and options.shape:
            request |= options.shape.asked
        if tools:
            request["tools"] = [
                tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
            ]
        seed = derive_seed(spec.seed, self._member, len(self.calls))
        choice = await self._server.complete(request, room, seed, self.retried_errors.append)

        reply = choice["message"]
        try:
            said = _text(reply.get("content") or reply.get("refusal") or "")
            called = [_spelled(call["function"]) for call in reply.get("tool_calls") or ()]
            calls = [{key: call[key] for key in ("id", "type", "function")} for call in reply.get("tool_calls") or ()]
        except (KeyError, TypeError, AttributeError):
            raise Fault("the server's reply is not a chat message") from None
        images = tuple(image for message in messages for image in message.images if image)
        cut = choice.get("finish_reason") == "length"
        self.calls.append(Call(None, 0, (), (), (), BASE_VERSION, spec.temperature, cut, images))
        text = "\n".join(filter(None, [said, *called]))
        # Some servers give the prefilled text back, and a model that was asked for it has said it.
        echoed = prefix and text.lstrip().startswith(prefix.lstrip())
        text = text.lstrip().removeprefix(prefix.lstrip()) if echoed else text
        thoughts = reply.get("reasoning") or reply.get("reasoning_content")
        if isinstance(thoughts, str) and thoughts.strip():
            text = _with_thoughts(thoughts, text, prefix, bool(echoed), self._server.prefills, cut)
        calling = {"role": "assistant", "content": said or None, "tool_calls": calls} if calls else None
        return _Reply("assistant", prefix, text, calling=calling)

    def _history(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """The protocol wants an answer to each tool call, in text, and no such answer without a call."""
        chat: list[dict[str, Any]] = []
        answered = 0  # where the answers to the latest calls start
        for message in messages:
            if isinstance(message, _Reply) and message.calling:
                chat.append(dict(message.calling))
            elif chat and "tool_calls" in chat[-1]:
                answered = len(chat)
                first, *others = (call["id"] for call in chat[-1]["tool_calls"])
                answer = "(see the next message)" if message.images else message.content
                chat.append({"role": "tool", "tool_call_id": first, "content": answer})
                chat += [{"role": "tool", "tool_call_id": other, "content": _NO_ANSWER} for other in others]
                chat += [{"role": "user", "content": _content(message)}] if message.images else []
            elif message.role == "tool" and not message.images and chat and chat[-1]["content"] is _NO_ANSWER:
                # An agent may answer each call by itself.
                next(message for message in chat[answered:] if message["content"] is _NO_ANSWER)["content"] = (
                    message.content
                )
            else:
                role = "user" if message.role == "tool" and not self._server.raw_tools else message.role
                chat.append({"role": role, "content": _content(message)})
        return chat


def _with_thoughts(thoughts: str, text: str, prefix: str, echoed: bool, prefilled: bool, cut: bool) -> str:
    """What the model wrote after the prefix, before the server's reasoning parser took the thoughts out of it."""
    thinking = _THINK in prefix and _THINK_END not in prefix
    if echoed and thinking:  # it was asked for the tag, and so has thought once more in its content
        return thoughts + (text if _THINK_END in text else _THINK_END + text)
    closed = thoughts + (_THINK_END + text if text or not cut else "")
    if not prefix:
        return text if _THINK_END in text else _THINK + closed
    if thinking:
        return closed
    if echoed or not prefilled:  # these thoughts came before the prefix, where a reply has no room for them
        return text
    return closed if text else thoughts  # some parsers take all for thoughts until they meet the closing tag


def _content(message: Message) -> Any:
    text = message.text.encode(errors="replace").decode()
    if not message.images:
        return text
    texts = text.split(IMAGE_PLACE)
    if len(texts) != len(message.images) + 1:
        texts = [*[""] * len(message.images), text]
    parts: list[dict[str, Any]] = [{"type": "text", "text": texts[0]}]
    for image, after in zip(message.images, texts[1:], strict=True):
        if image:
            url = f"data:image/png;base64,{base64.b64encode(image.png).decode()}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
        else:
            parts.append({"type": "text", "text": IMAGE_GONE})
        parts.append({"type": "text", "text": after})
    return [part for part in parts if part.get("text") != ""]


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _spelled(function: Mapping[str, Any]) -> str:
    """An environment reads text, so a call that the server has parsed is written out again, in Hermes's format."""
    arguments = function["arguments"]
    return ToolCall(function["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)).spelled()
