"""Tool calls as a model writes them: between Hermes's tags, as Qwen does, or as one bare object, as Llama 3 does."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_OPEN = re.compile(r"<tool_call>\s*")
_CLOSE = re.compile(r"\s*(</tool_call>|\Z)")  # a stop sequence may have taken the tag


class ToolCall(NamedTuple):
    """`arguments` is JSON."""

    name: str
    arguments: str

    @classmethod
    def of(cls, name: str, arguments: Any) -> "ToolCall":
        """The same arguments give the same call, however a client has spaced and escaped them."""
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                return cls(name, arguments)
        # A model can write half a surrogate pair, which a client could not send back.
        return cls(name, json.dumps(arguments, ensure_ascii=False).encode(errors="replace").decode())

    def spelled(self) -> str:
        return f'<tool_call>\n{{"name": {json.dumps(self.name)}, "arguments": {self.arguments or "{}"}}}\n</tool_call>'

    def for_template(self) -> dict[str, Any]:
        arguments: Any = self.arguments
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
        return {"type": "function", "function": {"name": self.name, "arguments": arguments}}


def find_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """What is left of the text, and its calls. One that is malformed stays in the text."""
    bare, end = _call_at(text, len(text) - len(text.lstrip()), "parameters")
    if bare and not text[end:].strip():
        return "", (bare,)
    rest, calls, done = "", [], 0
    for tag in _OPEN.finditer(text):
        if tag.start() >= done:  # else it stands inside the arguments of the call before
            call, end = _call_at(text, tag.end(), "arguments")
            if call and (closing := _CLOSE.match(text, end)):
                rest += text[done : tag.start()]
                calls.append(call)
                done = closing.end()
    return ((rest + text[done:]).strip(), tuple(calls)) if calls else (text, ())


def introduce(tools: Sequence[Mapping[str, Any]]) -> str:
    """For the system prompt of a model whose chat template has no place for tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = ToolCall("NAME", '{"KEY": "VALUE"}').spelled()
    return f"You have these tools:\n{listed}\nTo call one, write:\n{example}"


def _call_at(text: str, start: int, key: str) -> tuple[ToolCall | None, int]:
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start
    if isinstance(value, dict) and isinstance(name := value.get("name"), str):
        arguments = value.get(key, value.get("arguments", {} if len(value) == 1 and key == "arguments" else None))
        if isinstance(arguments, dict):
            return ToolCall.of(name, arguments), end
    return None, start
