"""Tells verl-style keys from ours, with which they share sections such as `data` and `critic`."""

import difflib
from collections.abc import Container, Iterator, Mapping
from typing import Any

from rollmesh.config.compat.table import SHORT_NAMES, TABLE
from rollmesh.config.schema import Config
from rollmesh.errors import InputError

CLASS_KEY = "_target_"
"""verl puts one in most of its sections."""

_LEAVES = {*TABLE, *SHORT_NAMES}
_BRANCHES = {key[:end] for key in TABLE for end, letter in enumerate(key) if letter == "."}


def split(tree: Mapping[str, Any], variables: Container[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our part of a nested config, and its verl-style keys with dots. Top-level `variables` are in neither."""
    own, foreign = _sort(tree, Config, "", variables)
    for name in _BRANCHES.intersection(own):
        if isinstance(own[name], dict):
            own[name], more = _sort(own[name], Config.model_fields[name].annotation, f"{name}.", ())
            foreign |= more
    return own, foreign


def _sort(tree: Mapping[str, Any], schema: Any, prefix: str, variables: Container[str]) -> tuple[dict, dict]:
    own: dict[str, Any] = {}
    foreign: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if name in schema.model_fields:
            own[name] = value
        elif key in _LEAVES or key in _BRANCHES or name == CLASS_KEY:
            foreign |= dict(_flatten(key, value))
        elif name not in variables:
            ours, theirs = set(schema.model_fields), _children(prefix)
            mistyped = set(difflib.get_close_matches(str(name), sorted(ours | theirs), n=1, cutoff=0.8)) - ours
            if mistyped or (prefix and any(known.startswith(prefix) and known.endswith(f".{name}") for known in TABLE)):
                raise _unknown(key)
            own[name] = value  # the schema refuses it, with the nearest of our keys
    return own, foreign


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if key in _LEAVES or key.endswith(CLASS_KEY):
        yield key, value
    elif key not in _BRANCHES:
        while isinstance(value, dict) and len(value) == 1 and not _sibling(key):
            ((name, value),) = value.items()
            key = f"{key}.{name}"
        raise _unknown(key)
    elif not isinstance(value, dict | None):
        raise InputError(f"{key}: should be a mapping of keys to values, not {value!r:.40}")
    else:
        for name, item in (value or {}).items():
            yield from _flatten(f"{key}.{name}", item)


def _children(prefix: str) -> set[str]:
    return {key.removeprefix(prefix).split(".")[0] for key in _LEAVES if key.startswith(prefix)}


def _sibling(key: str) -> str | None:
    parent, dot, name = key.rpartition(".")
    matches = difflib.get_close_matches(name, sorted(_children(parent + dot)), n=1, cutoff=0.8)
    return f"{parent}{dot}{matches[0]}" if matches else None


def _unknown(key: str) -> InputError:
    namesakes = [other for other in TABLE if other.rpartition(".")[2] == key.rpartition(".")[2]]
    meant = _sibling(key) or difflib.get_close_matches(key, namesakes or list(TABLE), n=1, cutoff=0)[0]
    return InputError(f"unknown key {key}; did you mean {meant}?")
