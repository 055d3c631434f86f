"""Completions and errors in OpenAI's shapes."""

import hashlib
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollmesh.replies.calls import ToolCall
from rollmesh.replies.reader import Reader, reader_of
from rollmesh.utils.parsing import parse_json
from rollmesh.web.openai.request import ChatRequest
from rollmesh.web.server import Refusal

CONTEXT_FULL = "context_length_exceeded"


class Answer(str):
    """A reply's whole text, which also carries the response that tells a client of it. A refusal has no text."""

    status: int = 200
    body: dict[str, Any]

    @property
    def error(self) -> dict[str, Any]:
        return self.body.get("error", {})


def as_parts(request: ChatRequest, reply: str) -> tuple[str, str, tuple[ToolCall, ...]]:
    """The thoughts, content and tool calls that a client is told of. Like vLLM, this does not repeat the prefill.

    Thoughts stay in the content where it was the client that asked for them: by a prefill, or of a model whose chat
    template knows none.
    """
    reader = reader_of(reply)
    reading = reader.read(reply, request.tools if request.tools and request.tool_choice != "none" else None)
    calls = reading.calls if request.parallel_tool_calls else reading.calls[:1]
    if request.response_format["type"] != "text" and not (
        calls and reader.form == "llama"
    ):  # whose calls are bare JSON
        thoughts, rest = _after_thoughts(reader, reply)
        with suppress(ValueError):
            parse_json(rest)
            return thoughts, rest.strip(), ()  # a tag or a call that its strings spell is only text
    if reader.tags and not request.prefill:
        return reading.thoughts, reading.content, calls
    return "", reading.text.removeprefix(request.prefill), calls


def _after_thoughts(reader: Reader, reply: str) -> tuple[str, str]:
    if not (reader.tags and (reader.thinking or reply.lstrip().startswith(reader.tags.opening))):
        return "", reply
    thoughts, _, rest = reply.lstrip().removeprefix(reader.tags.opening).partition(reader.tags.closing)
    return thoughts.strip(), rest


def as_message(request: ChatRequest, reply: str) -> tuple[str, tuple[ToolCall, ...]]:
    """What a client sends back of a reply: its content and its tool calls."""
    return as_parts(request, reply)[1:]


def completed(request: ChatRequest, reply: str, cut: bool = False, usage: tuple[int, int] = (0, 0)) -> Answer:
    """`usage` counts the tokens of the prompt and of the reply."""
    thoughts, content, calls = as_parts(request, reply)
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if thoughts:
        message["reasoning_content"] = thoughts
    if calls:
        # Not random, so that an agent which quotes them plays the same episode on the same seed.
        stem = hashlib.sha256(json.dumps([len(request.messages), reply]).encode()).hexdigest()[:16]
        message["content"] = content or None
        message["tool_calls"] = [
            {"id": f"call_{stem}_{index}", "type": "function", "function": call._asdict()}
            for index, call in enumerate(calls)
        ]
    reason = "length" if cut else "tool_calls" if calls else "stop"
    answer = Answer(reply)
    answer.body = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)},
    }
    return answer


def refused(refusal: Refusal) -> Answer:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    answer = Answer()
    answer.status = refusal.status
    answer.body = {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}
    return answer


def too_long() -> Answer:
    """LiteLLM knows an overflow by these first words, and the agents built on it then shorten their history."""
    return refused(Refusal(400, CONTEXT_FULL, "this model's maximum context length is too small for these messages"))


def overflowed(reply: str) -> bool:
    return isinstance(reply, Answer) and reply.error.get("code") == CONTEXT_FULL


def events(request: ChatRequest, body: dict[str, Any]) -> Iterator[str]:
    """A finished completion as server-sent events."""
    (choice,) = body["choices"]
    message, heading = choice["message"], {**body, "object": "chat.completion.chunk", "usage": None}
    deltas = [{key: value for key, value in message.items() if key != "tool_calls"}]
    deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.get("tool_calls", ()))]
    steps = [*((delta, None) for delta in deltas), ({}, choice["finish_reason"])]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]} for delta, reason in steps]
    chunks += [{"choices": [], "usage": body["usage"]}] if request.stream_options.get("include_usage") else []
    yield from (f"data: {json.dumps(heading | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
