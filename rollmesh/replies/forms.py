"""The forms in which model families write tool calls. A chat template shows which is its own by writing a call."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rollmesh.replies.calls import ToolCall
from rollmesh.replies.values import gemma_at, json_at, literal_at, typed

Tools = Sequence[Mapping[str, Any]]
_NAME = r"([\w.-]+)"


class Cursor:
    """A place in a reply. Each method moves past what it reads, or raises `ValueError` with words for the model."""

    def __init__(self, text: str, at: int, tools: Tools) -> None:
        self.text, self.at, self._tools = text, at, tools

    def skip(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL).match(self.text, self.at):
            self.at = found.end()
        return found

    def take(self, pattern: str, what: str) -> re.Match[str]:
        if not (found := self.skip(pattern)):
            raise ValueError(f"The call lacks {what}.")
        return found

    def close(self, tag: str) -> None:
        """A stop string may have taken the tag."""
        self.take(rf"\s*(?:{re.escape(tag)}|\Z)", tag)

    def value(self, read: Callable[[str, int], tuple[Any, int]] = json_at) -> Any:
        value, self.at = read(self.text, self.at)
        return value

    def unquoted(self, name: str, key: str, text: str) -> Any:
        """The value that `text` stands for, as the argument `key` of the tool `name`."""
        for tool in self._tools:
            match tool.get("function", tool):
                case {"name": known, "parameters": {"properties": Mapping() as fields, **rest}} if known == name:
                    return typed(text, fields.get(key), rest.get("$defs", rest.get("definitions")))
        return typed(text, None)


class Form(NamedTuple):
    """`parse` reads the calls that follow the pattern `opening`."""

    opening: str
    parse: Callable[[Cursor], list[ToolCall]]


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        with suppress(ValueError):
            value, end = json_at(arguments, 0)
            arguments = arguments if arguments[end:].strip() else value
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError('A call is an object with "name" and "arguments".')
    return ToolCall.of(name.encode(errors="replace").decode(), arguments)


def _from_object(value: Any) -> ToolCall:
    fields = value if isinstance(value, dict) else {}
    absent: Any = {} if len(fields) == 1 else None  # arguments under another key must not get lost
    return _call(fields.get("name"), fields.get("arguments", fields.get("parameters", absent)))


def _hermes(cursor: Cursor) -> list[ToolCall]:
    """Its end is where its JSON ends, since an argument may spell the closing tag."""
    call = _from_object(cursor.value())
    if not cursor.skip(r"(?=\s*<tool_call>)"):
        cursor.close("</tool_call>")
    return [call]


def _llama(cursor: Cursor) -> list[ToolCall]:
    """Nothing marks these, so they must be all the rest of the reply."""
    calls: list[ToolCall] = []
    while not (calls and cursor.skip(r"\s*\Z")):
        if not (isinstance(value := cursor.value(), dict) and value.keys() & {"parameters", "arguments"}):
            raise ValueError('A call is an object with "name" and "parameters".')
        calls.append(_from_object(value))
        cursor.skip(r"\s*;")
    return calls


def _json_list(cursor: Cursor) -> list[ToolCall]:
    value = cursor.value()
    return [_from_object(one) for one in (value if value and isinstance(value, list) else [value])]


def _qwen_xml(cursor: Cursor) -> list[ToolCall]:
    name, arguments = cursor.take(rf"\s*<function={_NAME}>", "<function=NAME>")[1], {}
    while found := cursor.skip(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"):
        arguments[found[1]] = cursor.unquoted(name, found[1], found[2])
    cursor.take(r"\s*</function>", "</parameter> or </function>")
    cursor.close("</tool_call>")
    return [_call(name, arguments)]


def _glm(cursor: Cursor) -> list[ToolCall]:
    name, arguments = cursor.take(rf"\s*{_NAME}", "a name")[1], {}
    pair = r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))"
    while found := cursor.skip(pair):
        arguments[found[1]] = cursor.unquoted(name, found[1], found[2])
    cursor.take(r"\s*</tool_call>", "</arg_value> or </tool_call>")  # without it, more arguments may have been cut off
    return [_call(name, arguments)]


def _gemma(cursor: Cursor) -> list[ToolCall]:
    name = cursor.take(rf"call:{_NAME}(?=\{{)", "call:NAME{")[1]
    call = _call(name, cursor.value(gemma_at))
    cursor.close("<tool_call|>")
    return [call]


def _harmony(cursor: Cursor) -> list[ToolCall]:
    name = cursor.take(rf"{_NAME}(?:[\w ]|<\|channel\|>|<\|constrain\|>)*+<\|message\|>", "<|message|>")[1]
    return [_call(name, cursor.value())]


def _mistral(cursor: Cursor) -> list[ToolCall]:
    if found := cursor.skip(rf"\s*{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]"):
        return [_call(found[1], cursor.value())]
    return _json_list(cursor)


def _python(closing: str) -> Callable[[Cursor], list[ToolCall]]:
    def parse(cursor: Cursor) -> list[ToolCall]:
        calls: list[ToolCall] = []
        cursor.skip(r"\s*\[")
        while not calls or cursor.skip(rf"(?=[\s,]*+{_NAME}\()"):
            name, arguments = cursor.take(rf"[\s,]*+{_NAME}\(", "NAME(")[1], {}
            while not cursor.skip(r"[\s,]*+\)"):
                key = cursor.take(rf"[\s,]*+{_NAME}\s*=\s*", "KEY=")[1]
                arguments[key] = cursor.value(literal_at)
            calls.append(_call(name, arguments))
        cursor.skip(r"\s*\]")
        cursor.close(closing)
        return calls

    return parse


FORMS = {
    "hermes": Form("<tool_call>", _hermes),
    "qwen_xml": Form("<tool_call>", _qwen_xml),
    "glm": Form("<tool_call>", _glm),
    "gemma": Form(r"<\|tool_call>", _gemma),
    "harmony": Form(r"(?:<\|channel\|>(?:commentary|analysis))? ?to=functions\.", _harmony),
    "mistral": Form(r"\[TOOL_CALLS\]", _mistral),
    "granite": Form(r"<\|tool_call\|>", _json_list),
    "olmo": Form("<function_calls>", _python("</function_calls>")),
    "lfm": Form(r"<\|tool_call_start\|>", _python("<|tool_call_end|>")),
    "llama": Form(r"<\|python_tag\|>", _llama),
}
