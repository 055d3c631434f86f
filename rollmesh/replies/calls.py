"""A tool call, whatever form it was written in."""

import json
from contextlib import suppress
from typing import Any, NamedTuple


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
        """In Hermes's form, which is read for every model."""
        return f'<tool_call>\n{{"name": {json.dumps(self.name)}, "arguments": {self.arguments or "{}"}}}\n</tool_call>'

    def for_template(self) -> dict[str, Any]:
        arguments: Any = self.arguments
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
        return {"type": "function", "function": {"name": self.name, "arguments": arguments}}
