"""The one reader of replies, for the chat API, the tool loop and the terminal."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from rollmesh.replies.calls import ToolCall
from rollmesh.replies.forms import FORMS, Cursor, Tools
from rollmesh.replies.values import json_at

_MAX_COMPLAINTS = 32  # each may have cost a look through all the rest of the reply
_BARE_CALL = re.compile(r'\s*\{\s*"(?:type"\s*:\s*"function"\s*,\s*")?name"\s*:\s*"[^"]*"\s*,\s*"parameters"')


class Tags(NamedTuple):
    """What stands around a model's thoughts. `framing` is a pattern for further marks, which are not its text."""

    opening: str
    closing: str
    framing: str = ""


THINK = Tags("<think>", "</think>")
TAGS = (
    Tags(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        r"<\|start\|>assistant|<\|call\|>|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
    ),
    Tags("<|channel>thought", "<channel|>"),
    Tags("[THINK]", "[/THINK]"),
    THINK,
)


def after_thoughts(reply: str) -> str:
    """What follows the last `</think>`, or else all of it."""
    return reply.rpartition(THINK.closing)[2]


@dataclass(frozen=True)
class Reading:
    """A reply, taken apart. `content` is what is left without thoughts and calls, and `text` without calls alone.

    `attempts` has the calls in order, with a complaint in place of each that cannot be read, which stays in the text.
    A reply is `unfinished` if it ends inside its thoughts, before any call.
    """

    thoughts: str
    content: str
    text: str
    attempts: tuple[ToolCall | str, ...] = ()
    unfinished: bool = False

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(attempt for attempt in self.attempts if isinstance(attempt, ToolCall))


@dataclass(frozen=True)
class Reader:
    """How one model writes. The default is for a model whose chat template knows neither tools nor thoughts.

    `form` is a key of `FORMS`, and `example` a call in it. `tags` are those that the template knows. With `thinking`,
    the prompt has already opened the thoughts.
    """

    form: str | None = None
    example: str = ToolCall("NAME", '{"KEY": "VALUE"}').spelled()
    tags: Tags | None = None
    thinking: bool = False

    def read(self, reply: str, tools: Tools | None = None) -> Reading:
        """Calls are looked for only where `tools` is given, whose schemas settle the types of unquoted arguments.

        Hermes's form and a bare JSON call are read beside the model's own, since a prompt may ask for them.
        """
        tags = self.tags or THINK
        forms = [] if tools is None else list(dict.fromkeys([self.form or "hermes", "hermes"]))
        marks = re.compile("|".join([*map(re.escape, tags[:2]), *(FORMS[form].opening for form in forms)]))
        thoughts: list[str] = []
        attempts: list[ToolCall | str] = []
        content = text = ""
        at = complaints = 0
        unfinished = False
        if self.thinking or reply.lstrip().startswith(tags.opening):
            thought, closed, rest = reply.partition(tags.closing)
            thoughts.append(thought.lstrip().removeprefix(tags.opening))
            if not closed:
                return Reading(thoughts[0].strip(), "", reply, unfinished=True)
            at = len(reply) - len(rest)
            text = reply[:at]
        if forms and (bare := self._bare(Cursor(reply, at, tools or ()))):
            attempts = bare
            at = len(reply) if isinstance(bare[0], ToolCall) else at
        last_closing = reply.rfind(tags.closing)
        while complaints < _MAX_COMPLAINTS and (mark := marks.search(reply, at)):
            content += reply[at : mark.start()]
            text += reply[at : mark.start()]
            at = mark.end()
            if mark[0] == tags.opening and at <= last_closing and not _in_fence(content):
                end = reply.index(tags.closing, at)
                thoughts.append(reply[at:end])
                at = end + len(tags.closing)
                text += reply[mark.start() : at]
            elif mark[0] == tags.opening and self.tags and not _in_fence(content):  # and they never close
                thoughts.append(reply[at:])
                unfinished, text, at = not attempts, text + reply[mark.start() :], len(reply)
            elif mark[0] == tags.closing and not (thoughts or tags.framing or _in_fence(content)):
                # A prompt that is not known here opened them. With framing, the tag also ends other parts of a reply.
                thoughts, attempts, content, text = [reply[: mark.start()]], [], "", reply[:at]
            elif mark[0] in tags[:2]:
                content, text = content + mark[0], text + mark[0]
            else:
                try:
                    calls, at = _parse(forms, reply, mark.start(), tools or ())
                    attempts += calls
                except ValueError as error:
                    attempts.append(str(error))
                    content, text, complaints = content + mark[0], text + mark[0], complaints + 1
        content, text = content + reply[at:], text + reply[at:]
        if tags.framing:
            content = re.sub(f"{tags.framing}|{re.escape(tags.closing)}", "", content)
        called = any(isinstance(attempt, ToolCall) for attempt in attempts)
        return Reading(
            "\n".join(thoughts).strip(),
            content.strip() if called or thoughts else content,
            text.strip() if called else text,
            tuple(attempts),
            unfinished,
        )

    def after(self, prompt: str) -> "Reader":
        """For the reply to this prompt."""
        thinking = bool(self.tags and prompt[-100:].rstrip().endswith(self.tags.opening))
        return self if thinking == self.thinking else replace(self, thinking=thinking)

    def reply(self, text: str) -> str:
        """The text, for an environment to `read`."""
        if self == Reader():
            return text
        reply = Reply(text)
        reply.reader = self
        return reply

    def _bare(self, cursor: Cursor) -> list[ToolCall | str]:
        start = cursor.at
        try:
            return list(FORMS["llama"].parse(cursor))
        except ValueError as error:  # most replies are no call at all
            return [str(error)] if self.form == "llama" and _BARE_CALL.match(cursor.text, start) else []


class Reply(str):
    """A reply's text, which carries its model's reader to the environment."""

    reader: Reader


def reader_of(reply: str) -> Reader:
    return reply.reader if isinstance(reply, Reply) else Reader()


class Found(NamedTuple):
    calls: tuple[ToolCall, ...]
    start: int
    end: int


def find_call(form: str, text: str, tools: Tools, start: int = 0) -> Found | None:
    """The first place at which a chat template has written calls in this form."""
    if form == "llama":  # which has no marks, and here is followed by the end of the turn
        if not (bare := _BARE_CALL.search(text, start)):
            return None
        with suppress(ValueError):
            end = json_at(text, bare.start())[1]
            calls = FORMS[form].parse(Cursor(text[:end], bare.start(), tools))
            return Found(tuple(calls), text.index("{", bare.start()), end)
        return None
    for mark in re.compile(FORMS[form].opening).finditer(text, start):
        with suppress(ValueError):
            calls, end = _parse([form], text, mark.start(), tools)
            return Found(tuple(calls), mark.start(), end)
    return None


def _parse(forms: list[str], reply: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
    """The calls at `start` in the first form that fits, and where they end."""
    errors = []
    for form in (FORMS[name] for name in forms):
        cursor = Cursor(reply, start, tools)
        try:
            if cursor.skip(form.opening):
                return form.parse(cursor), cursor.at
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _in_fence(text: str) -> bool:
    """A tag in a block of code is that code's text."""
    return text.count("```") % 2 == 1
