"""Between the model's text and OpenEnv's JSON."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollmesh.config.explain import nearest
from rollmesh.errors import EnvFault

_BOOKKEEPING = "metadata"  # every action and observation has it. It is not meant for the agent, and may hold answers


class Actions:
    """How a reply becomes an action, given the server's JSON schema for one."""

    def __init__(self, schema: Mapping[str, Any], field: str | None) -> None:
        self._fields = {name: part for name, part in schema.get("properties", {}).items() if name != _BOOKKEEPING}
        self._schema = {key: schema[key] for key in ("required", "$defs") if key in schema}
        if field and self._fields and field not in self._fields:
            raise EnvFault(f"action_field: the server's action has no field {field!r}{nearest(field, self._fields)}")
        self._chosen = field is not None
        self._field = field or (next(iter(self._fields)) if len(self._fields) == 1 else None)

    def instructions(self) -> str:
        if self._field is None:
            schema = _json({"properties": self._fields, **self._schema})
            return f"Act by ending each reply with one JSON object that fits this schema:\n{schema}"
        schema = self._fields.get(self._field, {}) | {k: v for k, v in self._schema.items() if k == "$defs"}
        return f"Reply with nothing but your next action's {self._field}, which fits this schema:\n{_json(schema)}"

    def parse(self, reply: str) -> dict[str, Any] | None:
        """None if the reply holds nothing that could be sent."""
        action = None if self._chosen else _last_object(reply)
        if self._field and self._field not in (action or ()):
            action = {self._field: self._value(self._field, reply.strip())}
        try:
            json.dumps(action, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return None
        return action

    def _value(self, field: str, text: str) -> Any:
        if not self._takes_text(self._fields.get(field, {"type": "string"})):
            with suppress(ValueError, RecursionError):
                return json.loads(text)
        return text

    def _takes_text(self, schema: Mapping[str, Any]) -> bool:
        if "$ref" in schema:
            return self._schema.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}).get("type") == "string"
        return schema.get("type") == "string" or any(map(self._takes_text, schema.get("anyOf", ())))


def _last_object(text: str) -> dict[str, Any] | None:
    found, start = None, text.find("{")
    while start >= 0:
        try:
            found, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        except json.JSONDecodeError as error:
            end = max(error.pos, start + 1)  # a part of a broken object is no action
        except (ValueError, RecursionError):
            return None
        start = text.find("{", end)
    return found


def render(observation: Mapping[str, Any], fields: Sequence[str] | None) -> str:
    """A line for each field that has a value; a lone text stands without its name."""
    names = fields or [name for name in observation if name != _BOOKKEEPING]
    if missing := [name for name in names if name not in observation]:
        raise EnvFault(f"observation_fields: the server sent no {missing[0]!r}{nearest(missing[0], observation)}")
    if len(names) == 1 and isinstance(observation[names[0]], str):
        return observation[names[0]]
    values = {name: observation[name] for name in names if observation[name] not in (None, "")}
    return "\n".join(f"{name}: {value if isinstance(value, str) else _json(value)}" for name, value in values.items())


def complaint(error: Mapping[str, Any]) -> str:
    """A VALIDATION_ERROR, as feedback for the model."""
    problems = [
        f"{'.'.join(map(str, problem.get('loc', ())))}: {problem.get('msg')}".removeprefix(": ")
        for problem in error.get("errors") or ()
    ]
    return f"Invalid action. {'; '.join(problems) or error.get('message')}"[:1000]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
