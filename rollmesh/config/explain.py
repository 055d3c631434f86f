"""Turns a failed validation into one message that names the key and the remedy."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from rollmesh.config.schema import Config
from rollmesh.errors import InputError
from rollmesh.utils.redaction import redact

_UNMATCHED = {"top_p", "top_k", "min_p", "repetition_penalty"}

Keys = TypeVar("Keys", bound=BaseModel)


class _Quoter(reprlib.Repr):
    """Redacts before it shortens, since a part of a secret would not be recognised afterwards."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(redact(x), level)


def validated(kind: type[Keys], config: Mapping[str, Any], under: str = "") -> Keys:
    """Raises InputError."""
    try:
        return kind.model_validate(config)
    except ValidationError as error:
        raise InputError(explain(error, kind, under)) from None


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the likeliest meaning, or else all of them."""
    known = sorted(choices)
    matches = difflib.get_close_matches(word.lower(), known, n=1)
    return f"; did you mean {matches[0]}?" if matches else f"; known: {', '.join(known)}"


def explain(error: ValidationError, root: type[BaseModel] = Config, under: str = "") -> str:
    """`under` is the key of what was validated, where that is not a whole file."""
    # A mistyped key also leaves the right one missing; the typo is the cause.
    problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    location = ([under] if under else []) + [str(part) for part in problem["loc"]]
    key = ".".join(location)
    subject = f"{key}: " if key else ""
    match problem["type"]:
        case "extra_forbidden" | "invalid_key":
            if root is Config:
                return f"unknown key {key}{_suggest(location)}"
            return f"unknown key {key}{nearest(location[-1], _section_at(root, problem['loc'][:-1]).model_fields)}"
        case "missing":
            return f"{key} is missing"
        case "too_short" if not problem["input"]:
            return f"{subject}should not be empty"
        case "value_error":
            return f"{subject}{problem['ctx']['error']}"
        case "model_type" | "dict_type":
            return f"{subject}should be a mapping of keys to values, not {_Quoter().repr(problem['input'])}"
    expected = problem["msg"].removeprefix("Input ").split(", unable")[0].split(", got")[0]
    quotable = problem["type"] == "string_type" and isinstance(problem["input"], bool | dict)
    return f"{subject}{expected}, not {_Quoter().repr(problem['input'])}" + (". Put it in quotes" if quotable else "")


def _suggest(location: list[str]) -> str:
    *parents, word = location
    if parents == ["rollout"] and word in _UNMATCHED:
        return ": replies are sampled from the whole distribution, so that the learner's log-probs match"
    section = _section_at(Config, parents)
    prefix = "".join(f"{part}." for part in parents)
    if matches := difflib.get_close_matches(word.lower(), section.model_fields, n=1):
        return f"; did you mean {prefix}{matches[0]}?"
    sections = {name: _section(field.annotation) for name, field in Config.model_fields.items() if name != "tasks"}
    if homes := [f"{name}.{word}" for name, other in sections.items() if word in other.model_fields]:
        return f"; did you mean {' or '.join(homes)}?"
    return nearest(word, section.model_fields)


def _section_at(root: type[BaseModel], path: Iterable[str | int]) -> type[BaseModel]:
    """A part of the path that is no field, such as a task's name or an index, is passed over."""
    section = root
    for part in map(str, path):
        if part in section.model_fields and (inner := _section(section.model_fields[part].annotation)):
            section = inner
    return section


def _section(annotation: Any) -> Any:
    """The section in an annotation such as `dict[str, Task]`, or None."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section, get_args(annotation))), None)
