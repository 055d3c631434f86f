"""The grammar of a reply that must be a tool call or JSON, in llguidance's Lark syntax.

What stands around a call's name and arguments is taken from the chat template, which writes a few calls for that.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from rollmesh.errors import InputError
from rollmesh.replies.calls import ToolCall
from rollmesh.replies.reader import THINK, Reader
from rollmesh.rollout.render import Renderer
from rollmesh.rollout.template import ChatTemplate
from rollmesh.web.openai.shape import Schema, Shape

_TEXT = "/(?s:.*)/"
_IN_SINGLE_QUOTES = r"/([^'\\\x00-\x09\x0b-\x1f]|\\[\\'nrt])*'/"  # the rest of a string of Python's
_NAME, _KEYS, _WORD, _NUMBER = "ProbeName", ("ProbeKeyA", "ProbeKeyB"), "ProbeWord", 7531
_AFTER_THOUGHTS = {"<|end|>": "<|start|>assistant"}  # gpt-oss's thoughts are a message of their own
# Free whitespace would let a weak model write nothing else. These are the spaces of most templates' JSON.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class _Around(NamedTuple):
    """A template's text before an argument's value; and after it, up to the next key, the next call or the end."""

    before: str
    next_key: str
    next_call: str | None
    end: str


class Grammars:
    """`added` has the ids of the tokens that no text matches in llguidance, and that a grammar must name by id."""

    def __init__(self, template: ChatTemplate, added: Mapping[str, int]) -> None:
        self._template, self._added = template, added
        self._written: dict[tuple[str, int], list[str]] = {}
        self._marks = re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True))) or '(?!)'})")

    def of(self, shape: Shape, reader: Reader, prompt: str) -> str:
        """A model that thinks does so freely before the reply takes its shape, unless the prompt has ended that."""
        rules, replies = [], []
        if shape.schema:
            rules.append(f"object: {_json(shape.schema.value, shape.schema.strict)}")
            replies.append(f"{self._literal(self._template.lead)} object")
        if shape.tools:
            rules += self._calls(shape)
            replies.append(f"{self._literal(self._pieces({})[0])} call")
        thoughts = ""
        if reader.tags and not prompt.rstrip().endswith(reader.tags.closing):
            rules.append(self._up_to("thoughts", reader.tags.closing))
            gap = self._literal(_AFTER_THOUGHTS.get(reader.tags.closing, "")) or "/\\n{0,2}/"
            own = re.match(rf"\s*{re.escape(reader.tags.opening)}", self._a_call)  # GLM starts with a line break
            opening = self._literal(own[0] if own else reader.tags.opening)
            thoughts = f"thoughts {gap}" if reader.thinking else f"({opening} thoughts {gap})?"
        return "\n".join([f"start: {thoughts} ({' | '.join(replies)})", *rules])

    def _calls(self, shape: Shape) -> Iterator[str]:
        """A call starts with the tool's name. It ends the reply, or leads to the name in the next call."""
        yield f"call: {' | '.join(f'call_{number}' for number in range(len(shape.tools)))}"
        in_json = self._in_json
        if not in_json:
            closing = self._text_closing
            yield f"text: {_IN_SINGLE_QUOTES}" if closing == "'" else self._up_to("text", closing)
        for number, (name, schema) in enumerate(shape.tools.items()):
            start = f"call_{number}: {json.dumps(name)}"
            if in_json:
                yield f"{start} {self._literal(in_json.before)} json_{number} {self._ending(in_json, shape)}"
                yield f"json_{number}: {_json({**schema.value, 'type': 'object'}, schema.strict)}"
            else:
                yield from self._keyed(start, f"argument_{number}", schema, shape)

    def _keyed(self, start: str, rule: str, schema: Schema, shape: Shape) -> Iterator[str]:
        """For a form that writes each argument by itself. They come in the schema's order, as they do in JSON."""
        properties, required = schema.value.get("properties") or {}, schema.value.get("required") or []
        keys = list(properties)

        def onward(index: int, around: _Around) -> str:
            """To any of the keys from `index` up to the next required one; or, with none left, to the end."""
            needed = next((at for at in range(index, len(keys)) if keys[at] in required), None)
            following = " | ".join(f"{rule}_{at}" for at in range(index, len(keys) if needed is None else needed + 1))
            ways = [f"{self._literal(around.next_key)} ({following})"] if following else []
            return f"({' | '.join(ways + [self._ending(around, shape)] * (needed is None))})"

        yield f"{start} {onward(0, self._no_value)}"
        for index, key in enumerate(keys):
            own, value = _resolved(properties[key], schema.value), f"{rule}_{index}_value"
            around = self._around_text if self._writes_bare(own) else self._around_number
            before, after = self._literal(around.before), onward(index + 1, around)
            yield f"{rule}_{index}: {json.dumps(key)} {before} {value} {after}"
            yield from self._value(value, own, schema)

    def _value(self, rule: str, own: Mapping[str, Any], whole: Schema) -> Iterator[str]:
        if self._writes_bare(own):
            listed = own["enum"] if isinstance(own.get("enum"), list) else []
            words = " | ".join(json.dumps(word) for word in listed if isinstance(word, str))
            yield f"{rule}: ({words}) {self._literal(self._text_closing)}" if words else f"{rule}: text"
        elif self._template.reader.form == "gemma" and own.get("type") in ("array", "object"):
            # Inside these too, keys are bare and strings stand between marks.
            any_value = f"{self._literal(self._text_closing)} text | /-?(0|[1-9][0-9]*)(\\.[0-9]+)?|true|false/"
            yield f"{rule}: {rule}_{own['type']}"
            yield f"{rule}_any: {any_value} | {rule}_array | {rule}_object"
            yield f'{rule}_array: "[" ({rule}_any ("," {rule}_any)*)? "]"'
            yield f'{rule}_object: "{{" (/\\w+:/ {rule}_any ("," /\\w+:/ {rule}_any)*)? "}}"'
        else:
            definitions = {key: whole.value[key] for key in ("$defs", "definitions") if key in whole.value}
            yield f"{rule}: {_json({**definitions, **own}, whole.strict)}"

    def _writes_bare(self, schema: Mapping[str, Any]) -> bool:
        """Whether the value is a string that the form writes without JSON's quotes and escapes."""
        return _takes_text(schema) and not self._pieces(dict.fromkeys(_KEYS, _WORD))[2].endswith('"')

    def _ending(self, around: _Around, shape: Shape) -> str:
        end = self._literal(around.end) or '""'
        return f"({end} | {self._literal(around.next_call)} call)" if shape.parallel and around.next_call else end

    def _up_to(self, rule: str, closing: str) -> str:
        """Any text, and then `closing`."""
        closing = closing.lstrip() or closing
        if self._marks.search(closing):
            return f"{rule}: {_TEXT} {self._literal(closing)}"
        return f"{rule}[lazy]: {_TEXT} {json.dumps(closing)}"

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._marks.split(text))
        return " ".join(f"<[{self._added[one]}]>" if one in self._added else json.dumps(one) for one in pieces)

    @cached_property
    def _a_call(self) -> str:
        return self._template.write([ToolCall.of(_NAME, {})])

    @cached_property
    def _in_json(self) -> _Around | None:
        """If the arguments are one JSON object."""
        _, opening, colon, _ = self._pieces({_KEYS[0]: _NUMBER})
        if not (opening.endswith('{"') and colon.rstrip() == '":'):
            return None
        end, next_call = self._ends({_KEYS[0]: _NUMBER})
        return _Around(opening.removesuffix('{"'), "", next_call and next_call[1:], end[1:])

    @cached_property
    def _no_value(self) -> _Around:
        """After the name."""
        end, next_call = self._ends({})
        return _Around("", self._pieces({_KEYS[0]: _NUMBER})[1], next_call, end)

    @cached_property
    def _around_number(self) -> _Around:
        return self._around(_NUMBER, "")

    @cached_property
    def _around_text(self) -> _Around:
        return self._around(_WORD, self._text_closing)

    @cached_property
    def _text_closing(self) -> str:
        """The tag or the quote that ends a bare string."""
        after = self._pieces(dict.fromkeys(_KEYS, _WORD))[3]
        return after[: after.find(">") + 1] or after[:1]

    def _around(self, value: Any, closing: str) -> _Around:
        arguments = dict.fromkeys(_KEYS, value)
        before, next_key = self._pieces(arguments)[2:4]
        end, next_call = self._ends(arguments)
        skip = len(closing)
        return _Around(before, next_key[skip:], next_call and next_call[skip:], end[skip:])

    def _ends(self, arguments: Mapping[str, Any]) -> tuple[str, str | None]:
        """What follows a call's last value: in a last call, and up to the name in a further one, if one may follow."""
        single = self._pieces(arguments)
        parallel = self._template.takes_parallel_calls or not self._template.reader.form
        return single[-1], self._pieces(arguments, 2)[len(single) - 1] if parallel else None

    def _pieces(self, arguments: Mapping[str, Any], count: int = 1) -> list[str]:
        """The text of `count` calls, without the thoughts before them, cut at each name, key and value."""
        if (key := (json.dumps(arguments), count)) not in self._written:
            text = self._template.write([ToolCall.of(_NAME, arguments)] * count)
            _, closed, rest = text.partition((self._template.reader.tags or THINK).closing)
            text = rest.lstrip("\n") if closed and _NAME in rest else text
            pieces = re.split("|".join([_NAME, *_KEYS, _WORD, str(_NUMBER)]), text)
            if len(pieces) != count * (1 + 2 * len(arguments)) + 1:
                raise InputError(
                    f"a call cannot be forced in the form that the chat template of {self._template.name} has"
                )
            self._written[key] = pieces
        return self._written[key]


@lru_cache(4)
def grammars_of(renderer: Renderer) -> Grammars:
    added = json.loads(renderer.model.tokenizer)["added_tokens"]
    marks = [token for token in added if token["special"] or re.fullmatch("<.*>", token["content"])]
    return Grammars(renderer.template, {token["content"]: token["id"] for token in marks})


def _json(schema: Mapping[str, Any], strict: bool) -> str:
    """Unless `strict`, a keyword that llguidance does not know limits nothing."""
    match {"required": [], **schema}:
        case {"properties": dict(listed), "required": list(needed)} if "allOf" not in schema:
            if all(key in list(listed) for key in needed):  # left open, a weak model makes up keys until it is cut off
                schema = {"additionalProperties": False, **schema}
    options = {**_SPACING, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def _resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """A parameter's schema, in place of a reference to it, and without the choice of null."""
    match schema:
        case {"anyOf": [only, {"type": "null"}]}:
            return _resolved(only, root)
        case {"$ref": str(reference)} if reference.count("/") == 2:
            _, section, name = reference.split("/")
            found = root[section].get(name) if isinstance(root.get(section), dict) else None
            return found if isinstance(found, dict) else schema
    return schema if isinstance(schema, dict) else {}


def _takes_text(schema: Mapping[str, Any]) -> bool:
    match schema:
        case {"enum": list(values)}:
            return any(isinstance(value, str) for value in values)
        case {"type": kinds}:
            return kinds == "string" or (isinstance(kinds, list) and "string" in kinds)
        case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
            return any(isinstance(choice, dict) and _takes_text(choice) for choice in choices)
    return not schema.keys() & {"$ref", "allOf", "const"}
