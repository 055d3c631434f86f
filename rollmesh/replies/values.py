"""The ways in which models write a call's arguments. Each function raises `ValueError` for what it cannot read."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_JSON = json.JSONDecoder(strict=False)  # models put real line breaks in strings
_SPACE = re.compile(r"\s*")
_PYTHON_STRING = re.compile(r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' """, re.DOTALL | re.VERBOSE)
_PYTHON_PIECE = re.compile(rf"{_PYTHON_STRING.pattern} | [\w.+-]+ | \s+ | [^'\"]", re.DOTALL | re.VERBOSE)
_IN_PYTHON = {"true": "True", "false": "False", "null": "None"}
_GEMMA_PIECE = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|(?P<key>[^\s{}\[\],:<][^{}\[\],:<]*+)(?=:)|[^\s{}\[\],:<]+|[^<]', re.DOTALL
)


def json_at(text: str, start: int) -> tuple[Any, int]:
    """The value, and where it ends."""
    space = _SPACE.match(text, start)
    try:
        return _JSON.raw_decode(text, space.end() if space else start)
    except json.JSONDecodeError as error:
        raise ValueError(f"The call is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise ValueError("The call is not valid JSON: it is too large.") from None


def literal_at(text: str, start: int) -> tuple[Any, int]:
    """A value as JSON or as Python writes it, and where it ends."""
    with suppress(ValueError):
        return json_at(text, start)
    pieces = _balanced(_PYTHON_PIECE, text, start)
    source = " ".join(_IN_PYTHON.get(piece[0], piece[0]) for piece in pieces if piece[0].strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as \d, which stay as they are
            value = json.loads(json.dumps(ast.literal_eval(source.replace("\r", "\\r").replace("\n", "\\n"))))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("An argument is no string, number, list or mapping.") from None
    return value, pieces[-1].end()


def gemma_at(text: str, start: int) -> tuple[Any, int]:
    """JSON with bare keys, whose strings stand between two marks and escape nothing."""
    pieces = _balanced(_GEMMA_PIECE, text, start)
    quoted = [json.dumps(piece[piece.lastgroup]) if piece.lastgroup else piece[0] for piece in pieces]
    return json_at("".join("null" if piece == "None" else piece for piece in quoted), 0)[0], pieces[-1].end()


def typed(text: str, schema: Any, definitions: Any = None) -> Any:
    """Where a form writes strings without quotes, only the parameter's schema tells 5 from "5"."""
    kinds = _kinds(schema, definitions if isinstance(definitions, Mapping) else {})
    if "null" in kinds and text in ("null", "None"):
        return None
    if "string" not in kinds:
        with suppress(ValueError):
            value, end = literal_at(text.strip(), 0)
            if end == len(text.strip()) and not isinstance(value, str):
                return value
    return text


def _kinds(schema: Any, definitions: Mapping[str, Any]) -> list[Any]:
    if not isinstance(schema, Mapping):
        return []
    if "$ref" in schema:  # as pydantic writes an enum
        rest = dict(definitions)  # without this one, which may refer to itself
        return _kinds(rest.pop(str(schema["$ref"]).rpartition("/")[2], None), rest)
    named = schema.get("type")
    kinds = list(named) if isinstance(named, list | tuple) else [named]
    for key in ("anyOf", "oneOf", "allOf", "enum"):
        for choice in schema[key] if isinstance(schema.get(key), list | tuple) else ():
            kinds += ["string"] if isinstance(choice, str) else _kinds(choice, definitions)
    return [*kinds, "null"] if schema.get("nullable") else kinds


def _balanced(piece: re.Pattern[str], text: str, start: int) -> list[re.Match[str]]:
    """The pieces of one value: a single one, or all up to the bracket that closes the first."""
    pieces: list[re.Match[str]] = []
    depth = 0
    while found := piece.match(text, pieces[-1].end() if pieces else start):
        pieces.append(found)
        depth += (found[0] in ("(", "[", "{")) - (found[0] in (")", "]", "}"))
        if depth <= 0:
            return pieces
    raise ValueError("A string or a bracket is not closed.")
