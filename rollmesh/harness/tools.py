"""Tools that a model calls in its replies. A bad call is answered with what was wrong; a broken tool is a fault."""

import inspect
import json
import logging
import typing
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Protocol

import PIL.Image
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from rollmesh.config.explain import nearest
from rollmesh.errors import InputError, is_infrastructure
from rollmesh.harness.calling import call
from rollmesh.replies.calls import ToolCall
from rollmesh.replies.reader import reader_of
from rollmesh.types import Observation, Outcome
from rollmesh.utils.functions import Function
from rollmesh.utils.redaction import describe

log = logging.getLogger(__name__)

MAX_CALLS = 16
"""In one reply."""


class BadCall(Exception):
    """The model's call did not work. It is told the message."""


class Tool(Protocol):
    name: str
    description: str
    parameters: Mapping[str, Any]

    async def __call__(self, arguments: dict[str, Any]) -> Observation:
        """Raises `BadCall`; anything else is a fault."""


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # each would repeat its parameter's name in the prompt


class FunctionTool:
    """A Python function. Its type annotations are the schema, and its docstring is the description."""

    def __init__(self, name: str) -> None:
        function = self._function = Function(name, "tool")
        self.name = function.label
        inner: Any = getattr(function.target, "func", function.target)
        self.description = inspect.getdoc(inner) or ""
        try:
            hints = typing.get_type_hints(inner if inspect.isroutine(inner) else inner.__call__, include_extras=True)
            fields: dict[str, Any] = {
                f"field_{at}": _field(parameter, hints.get(key, Any))
                for at, (key, parameter) in enumerate(function.parameters.items())
            }
            rules = ConfigDict(extra="allow" if function.takes_any else "forbid", coerce_numbers_to_str=True)
            self._arguments = create_model(self.name, __config__=rules, **fields)
            schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        except Exception as error:
            problem = describe(error).splitlines()[0].split(". ")[0]
            raise InputError(f"{function.title}: JSON cannot describe its parameters ({problem})") from None
        self.parameters: Mapping[str, Any] = {
            key: value for key, value in schema.items() if key not in ("title", "additionalProperties")
        }

    async def __call__(self, arguments: dict[str, Any]) -> Observation:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
            raise BadCall("; ".join(problems)) from None
        named = {key: vars(checked)[f"field_{at}"] for at, key in enumerate(self._function.parameters)}
        values = (checked.model_extra or {}) | named
        try:
            result = await call(self._function, values)
        except Exception as error:
            if is_infrastructure(error):
                raise
            log.info("%s raised", self._function.title, exc_info=True)
            raise BadCall(describe(error)) from None
        return Observation("", (result,)) if isinstance(result, PIL.Image.Image) else Observation(str(result))


def _field(parameter: inspect.Parameter, hint: Any) -> tuple[Any, Any]:
    """Under an alias, since a parameter may bear the name of one of a model's own attributes."""
    if isinstance(parameter.default, FieldInfo):
        return Annotated[hint, parameter.default], Field(alias=parameter.name)
    if parameter.default is parameter.empty:
        return hint, Field(alias=parameter.name)
    return hint, Field(parameter.default, alias=parameter.name)


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InputError(f"two tools are named {tool.name}")

    def schemas(self) -> list[dict[str, Any]]:
        return [
            {
                "type": "function",
                "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
            }
            for tool in self._tools.values()
        ]

    async def answer(self, reply: str) -> Outcome | None:
        """A message for each of the reply's calls, which are made in order. None if it is no call, but an answer."""
        _, calls, unreadable = read_reply(reply, self.schemas())
        if not self._tools or not (calls or unreadable):
            return None
        results, failed = [], int(unreadable)
        for number, tool_call in enumerate(calls):
            try:
                if number >= MAX_CALLS:
                    raise BadCall(f"a reply may hold {MAX_CALLS} calls at most")
                results.append(await self._run(tool_call))
            except BadCall as error:
                results.append(Observation(f"Error: {error}"))
                failed += 1
        results += [Observation(f"Error: this call cannot be read. Write:\n{reader_of(reply).example}")] * unreadable
        *earlier, last = (replace(result, role="tool") for result in results)
        counts = {"tool_calls": float(len(results)), "tool_errors": float(failed)}
        return Outcome(replace(last, earlier=tuple(earlier)), valid=not failed, components=counts)

    async def _run(self, one: ToolCall) -> Observation:
        if one.name not in self._tools:
            raise BadCall(f"there is no tool {one.name!r:.80}{nearest(one.name[:80], self._tools)}")
        return await self._tools[one.name](json.loads(one.arguments))


def read_reply(reply: str, schemas: Sequence[Mapping[str, Any]] = ()) -> tuple[str, tuple[ToolCall, ...], bool]:
    """The text around its calls, the calls, and whether a further one cannot be read. Thoughts call nothing."""
    reading = reader_of(reply).read(reply, schemas)
    return reading.text, reading.calls, len(reading.attempts) > len(reading.calls)
