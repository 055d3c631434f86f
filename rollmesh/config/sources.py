"""Reads YAML files and key=value arguments into plain mappings."""

from pathlib import Path
from typing import Any

import yaml

# OmegaConf's loader reads 1e-6 as a number and refuses duplicate keys and alias bombs. OmegaConf.load would
# also parse every `${` in a prompt, so the loader is used by itself.
from omegaconf._yaml import get_yaml_loader

from rollmesh.errors import InputError

# On the command line these take their value as typed: a prompt often holds ": " or " #", which YAML would act on.
_TEXT_KEYS = {"system_prompt", "reply_prefix"}


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        value = yaml.load(path.read_bytes(), Loader=get_yaml_loader())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {_problem(error)}") from None
    if not isinstance(value, dict | None):
        raise InputError(f"{path}: should hold a mapping of keys to values")
    return value or {}


def parse_override(text: str) -> dict[str, Any]:
    """`a.b=1` as `{"a": {"b": 1}}`."""
    key, equals, source = text.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts):
        raise InputError(f"{text!r} is not key=value. Give a file with --config")
    value: Any = source
    if parts[-1] not in _TEXT_KEYS or source == "null" or source.startswith(("'", '"')):
        try:
            value = yaml.load(source, Loader=get_yaml_loader())
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"{key}: the value is not YAML ({_problem(error)}). Put it in quotes") from None
    for part in reversed(parts):
        value = {part: value}
    return value


def _problem(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    if isinstance(error, yaml.reader.ReaderError):
        return f"byte {error.position} is not text in UTF-8 ({error.reason})"
    return str(error).splitlines()[0]
