"""Tools for a model whose chat template has no place for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rollmesh.replies.calls import ToolCall
from rollmesh.replies.reader import Reader


def find_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """What is left of the text, and its calls. One that is malformed stays in the text."""
    reading = Reader().read(text, tools=())
    return reading.text, reading.calls


def introduce(tools: Sequence[Mapping[str, Any]], example: str = Reader().example) -> str:
    """For the system prompt."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"You have these tools:\n{listed}\nTo call one, write:\n{example}"
