"""What a request's `tool_choice` and `response_format` leave a reply free to be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Schema:
    """A JSON schema. One that is `strict` is refused if some keyword of it cannot be kept."""

    value: Mapping[str, Any]
    strict: bool = False


@dataclass(frozen=True)
class Shape:
    """A reply is JSON by `schema`, or else calls one of `tools`; if `parallel`, as often as it likes.

    `asked` are the request's own parameters, for a server that is to answer it.
    """

    tools: Mapping[str, Schema]
    schema: Schema | None
    parallel: bool
    asked: Mapping[str, Any]


def shape_of(tools: Sequence[Mapping[str, Any]], choice: Any, response_format: Any, parallel: bool) -> Shape | None:
    """None, if the reply is free. Raises `ValueError`."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    schema, forced = _schema_of(response_format), choice not in ("auto", "none")
    if not (forced or schema):
        return None
    names = _callable(choice, list(functions))
    if unknown := [name for name in names if name not in functions]:
        raise ValueError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools")
    if forced and not names:
        raise ValueError("tool_choice forces a call, and there are no tools")
    asked = {"tool_choice": choice} if tools and choice != "auto" else {}
    asked |= {"response_format": response_format} if schema else {}
    named = isinstance(choice, dict) and choice["type"] == "function"
    allowed = {name: _parameters(functions[name]) for name in names}
    return Shape(allowed, None if forced else schema, parallel and not named, asked)


def _callable(choice: Any, offered: list[str]) -> list[str]:
    match choice:
        case "auto" | "required":
            return offered
        case "none":
            return []
        case {"type": "function", "function": {"name": str(name)}}:
            return [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": list(tools)}} if all(
            isinstance(tool, dict) and tool.get("type") == "function" for tool in tools
        ):
            return [name for tool in tools for name in _callable(tool, offered)]
    raise ValueError('tool_choice should be auto, none, required, a function, or allowed_tools in the mode "required"')


def _schema_of(response_format: Any) -> Schema | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Schema({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as described}:
            return _checked(schema, described.get("strict"), "response_format")
    raise ValueError("response_format should have the type text or json_object, or json_schema with a schema")


def _parameters(function: Mapping[str, Any]) -> Schema:
    schema = function.get("parameters") or {"properties": {}}
    return _checked(schema, function.get("strict"), f"the tool {function['name']!r:.80}")


def _checked(schema: Any, strict: Any, owner: str) -> Schema:
    """As far as the grammar is built from it. llguidance checks the rest."""
    if isinstance(schema, dict) and isinstance(schema.get("properties", {}), dict):
        required = schema.get("required", [])
        if isinstance(required, list) and all(isinstance(key, str) for key in required):
            return Schema(schema, bool(strict))
    raise ValueError(f"the schema of {owner} should be a mapping, with a mapping of properties and a list of required")
