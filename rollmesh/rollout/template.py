"""A chat template and its habits, which are found by having it write small conversations."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import Template

from rollmesh.errors import InputError
from rollmesh.models.transformers_compat import chat_template_compiler
from rollmesh.replies.calls import ToolCall
from rollmesh.replies.forms import FORMS, Tools
from rollmesh.replies.reader import TAGS, THINK, Reader, find_call
from rollmesh.rollout.message import Message

_ASK, _AGAIN, _RULES = Message("user", "ProbeAsk"), Message("user", "ProbeAgain"), Message("system", "ProbeRules")
_ANSWER = Message("assistant", "ProbeAnswer")
_RESULTS = Message("tool", "ProbeOne"), Message("tool", "ProbeTwo")
# A form counts as readable only if all of this comes back from it. The keys are in order, since some templates sort.
_ARGUMENTS = {"count": 5, "digits": "5", "more": {"list": [1.5, True, "a"]}, "text": 'Say "it\'s",\n  a\\b'}
_KINDS = {"count": "integer", "digits": "string", "more": "object", "text": "string"}
_CALLS = ToolCall.of("probe_tool", _ARGUMENTS), ToolCall.of("probe_tool", {"text": "Other"})
_EXAMPLE = ToolCall.of("NAME", {"KEY": "VALUE"})
_SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in _KINDS.items()}}
_TOOL = {"name": "probe_tool", "description": "A probe.", "parameters": _SCHEMA | {"required": ["text"]}}
_TOOLS = [{"type": "function", "function": _TOOL}]


class ChatTemplate:
    """`name` is the model's. With `in_parts`, each content is a list of parts, as vision models take it."""

    def __init__(self, name: str, source: str, variables: Mapping[str, Any], in_parts: bool = False) -> None:
        self.name, self._source, self._variables, self._in_parts = name, source, variables, in_parts
        self._compile = chat_template_compiler()

    def apply(self, chat: Sequence[Mapping[str, Any]], tools: Any, prompting: bool = True) -> str:
        given = {"messages": chat, "tools": tools or None, "add_generation_prompt": prompting}
        try:
            return self._compiled.render({"documents": None, **self._variables, **given})
        except Exception as error:  # a template is a program, which may fail in any way
            raise InputError(f"the chat template of {self.name} refuses this conversation: {error}") from None

    def entries(
        self, messages: Sequence[Message], content: Callable[[int], Any], escape: Callable[[Any], Any], start: int = 0
    ) -> list[dict[str, Any]]:
        """The messages from `start` on, as `apply_chat_template` takes them. `content` gives that of each by its place.

        Calls are numbered with nine letters and digits, which is what Mistral's templates ask of an id.
        """
        entries: list[dict[str, Any]] = []
        calls: list[dict[str, Any]] = []
        count = answered = 0
        for at, message in enumerate(messages):
            more: dict[str, Any] = {}
            if message.role == "assistant":
                numbered = enumerate(message.tool_calls, count + 1)
                calls, answered = [{"id": f"call{number:05}", **call.for_template()} for number, call in numbered], 0
                count += len(calls)
                more = {"tool_calls": calls} if calls else {}
                if message.thoughts:  # templates differ in the key that they read
                    more |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], message.thoughts)
            elif message.role == "tool":
                if (place := answered if message.answers is None else message.answers) < len(calls):
                    more = {"tool_call_id": calls[place]["id"], "name": calls[place]["function"]["name"]}
                answered += 1
            if at >= start:
                entries.append({"role": escape(message.role), "content": content(at), **(more and escape(more))})
        return entries

    @cached_property
    def reader(self) -> Reader:
        """For a first reply. Its `form` is None if the template shows no tools, or writes calls that cannot be read."""
        source = self._source.replace(THINK.closing, THINK.opening)  # some only look for the end
        tags = next((tags for tags in TAGS if tags.opening in source), None)
        reader = Reader(tags=tags).after(self._written([_ASK]))
        if not self.takes_tools:
            return reader
        if not self.writes_calls:
            prompt = self._written([_ASK], _TOOLS)
            if "<tool_call>" in prompt and '"arguments"' in prompt:
                return replace(reader, form="hermes")
            if "<|tool_call|>" in prompt and "JSON list" in prompt:
                return replace(reader, form="granite", example=_as_list([_EXAMPLE]))
            return reader
        written = self._reply_with(_CALLS[:1])
        for form in FORMS:
            if (found := find_call(form, written, _TOOLS)) and found.calls == _CALLS[:1]:
                example = self._reply_with([_EXAMPLE])
                if found := find_call(form, example, ()):
                    return replace(reader, form=form, example=example[found.start : found.end])
        return reader

    def check_tools(self) -> None:
        """Refuse a template that would have the model call tools in a form which cannot be read."""
        if self.takes_tools and not self.reader.form:
            written = self._reply_with([_EXAMPLE]).strip()
            how = f"as {written[:160]!r}" if self.writes_calls else "in a form that it does not show"
            raise InputError(
                f"the chat template of {self.name} has tools called {how}, which rollmesh cannot read; "
                "give another template as model.chat_template"
            )

    def write(self, calls: Sequence[ToolCall]) -> str:
        """A first reply that makes these calls and nothing else, without its stop token."""
        reader = self.reader
        closing = f"\n{(reader.tags or THINK).closing}\n\n" if reader.thinking else ""
        if not (reader.form and self.writes_calls):
            spelled = _as_list(calls) if reader.form == "granite" else "\n".join(call.spelled() for call in calls)
            return closing + spelled
        written = self._reply_with(calls)
        first = last = find_call(reader.form, written, ())
        while last and (further := find_call(reader.form, written, (), last.end)):
            last = further
        if not (first and last):
            raise InputError(f"the chat template of {self.name} cannot write a call of {calls[0].name!r:.80}")
        follows_prompt = self._written([_ASK, _calling(calls)], _TOOLS, False).startswith(self._written([_ASK], _TOOLS))
        return written[: last.end] if follows_prompt else closing + written[first.start : last.end]

    @cached_property
    def takes_tools(self) -> bool:
        """Whether it shows tools to the model."""
        return self._written([_ASK], _TOOLS) not in ("", self._written([_ASK]))

    @cached_property
    def takes_system(self) -> bool:
        return self._shows(_RULES, _ASK) or not self._shows(_ASK)

    @cached_property
    def takes_later_system(self) -> bool:
        return self._shows(_ASK, _ANSWER, _RULES, _AGAIN) or not self._shows(_ASK)

    @cached_property
    def takes_users_in_a_row(self) -> bool:
        return self._shows(_ASK, _AGAIN) or not self._shows(_ASK)

    @cached_property
    def takes_results(self) -> bool:
        """Whether it shows a tool's result after the call."""
        return self._shows(_ASK, _calling(_CALLS[:1]), _RESULTS[0], tools=_TOOLS)

    @cached_property
    def takes_results_alone(self) -> bool:
        """Whether it shows tools' results after a reply in which it sees no call."""
        return self._shows(_ASK, _ANSWER, *_RESULTS, tools=_TOOLS)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return not self.writes_calls or "Other" in self._written([_ASK, _calling(_CALLS), *_RESULTS], _TOOLS)

    @cached_property
    def takes_text_beside_calls(self) -> bool:
        """gpt-oss refuses such text beside thoughts. Gemma 4 puts it after the results, and then asks for no reply."""
        bare = replace(_calling(_CALLS[:1]), thoughts="ProbeThought")
        without, beside = (
            self._written([_ASK, reply, _RESULTS[0]], _TOOLS).partition(_RESULTS[0].content)[2]
            for reply in (bare, replace(bare, content=_ANSWER.content))
        )
        return without == beside

    @cached_property
    def writes_calls(self) -> bool:
        """Some only describe them, and expect them in a reply's text."""
        return _CALLS[0].name in self._reply_with(_CALLS[:1])

    @cached_property
    def lead(self) -> str:
        """What it writes between the prompt and a reply's text, apart from empty thoughts."""
        prompt, written = self._written([_ASK]), self._written([_ASK, _ANSWER, _AGAIN])
        lead, found, _ = written.removeprefix(prompt).partition(_ANSWER.content)
        tags = self.reader.tags or THINK
        return lead if found and written.startswith(prompt) and tags.closing not in lead else ""

    @cached_property
    def takes_whole_replies(self) -> bool:
        """Whether a reply that is handed over as it was written comes out as one that is handed over in its parts."""
        calls = _CALLS[: 1 + self.takes_parallel_calls] if self.reader.form and self.writes_calls else ()
        tools, results = (_TOOLS, _RESULTS[: len(calls)]) if calls else (None, ())
        parts = replace(_ANSWER, tool_calls=calls, thoughts="ProbeThought" if self.reader.tags else "")
        prompt, written = self._written([_ASK], tools), self._written([_ASK, parts], tools, False)
        text = written.removeprefix(prompt)
        end = text.find(_ANSWER.content) + len(_ANSWER.content) if _ANSWER.content in text else 0
        while calls and (found := find_call(self.reader.form or "", text, (), end)):
            end = found.end
        whole = Message("assistant", text[:end])
        endings = [results, (*results, _ANSWER, _AGAIN)] if calls else [(_AGAIN,)]
        return all(
            self._written([_ASK, whole, *ending], tools) == self._written([_ASK, parts, *ending], tools) != ""
            for ending in endings
        )

    def _shows(self, *messages: Message, tools: Tools | None = None) -> bool:
        written = self._written(messages, tools)
        return all(message.content in written for message in messages)

    def _reply_with(self, calls: Sequence[ToolCall]) -> str:
        """All that follows the prompt; or the question, where the prompt is written otherwise once it has a reply."""
        prompt, written = self._written([_ASK], _TOOLS), self._written([_ASK, _calling(calls)], _TOOLS, False)
        return written[len(prompt) :] if written.startswith(prompt) else written.partition(_ASK.content)[2]

    def _written(self, messages: Sequence[Message], tools: Tools | None = None, prompting: bool = True) -> str:
        """Nothing, if the template refuses."""

        def content(at: int) -> Any:
            return [{"type": "text", "text": messages[at].content}] if self._in_parts else messages[at].content

        try:
            return self.apply(self.entries(messages, content, lambda value: value), tools, prompting)
        except InputError:
            return ""

    @cached_property
    def _compiled(self) -> Template:
        """With Transformers' filters and sandbox."""
        template = self._compile(self._source)
        template.globals = dict(template.globals)  # copying its ChainMap would be most of each rendering
        return template


def _as_list(calls: Sequence[ToolCall]) -> str:
    return "<|tool_call|>" + json.dumps([call.for_template()["function"] for call in calls], ensure_ascii=False)


def _calling(calls: Sequence[ToolCall]) -> Message:
    return Message("assistant", "", tool_calls=tuple(calls))
