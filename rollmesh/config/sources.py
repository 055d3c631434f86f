"""Reads YAML files and key=value arguments into plain mappings."""

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

# OmegaConf's loader reads 1e-6 as a number and refuses duplicate keys and alias bombs. OmegaConf.load would
# also parse every `${` in a prompt, so the loader is used by itself.
from omegaconf._yaml import get_yaml_loader

from rollmesh.errors import InputError

# On the command line these take their value as typed: a prompt often holds ": " or " #", which YAML would act on.
_PROMPT_KEYS = {"system_prompt", "reply_prefix", "reply_suffix"}
_PATH_KEYS = {
    ("run", "dir"),
    ("run", "init_from"),
    ("model", "path"),
    ("model_path",),
    ("experiment_name",),
    ("trainer", "experiment_name"),
    ("trainer", "default_local_dir"),
    ("actor_rollout_ref", "model", "path"),
    ("critic", "model", "path"),
}
# Here a value keeps its spelling, where YAML would read 2026.10 as 2026.1 and 007 as 7.
_TEXT_KEYS = {*_PATH_KEYS, ("engine", "replies")}

_TAG = "tag:yaml.org,2002:"
_NO_BREAK_SPACE = "\xa0"


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not text in {error.encoding.upper()}") from None


def read_mapping(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = _parse(text, ())
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    if not isinstance(value, dict | None):
        raise InputError(f"{path}: should hold a mapping of keys to values")
    return value or {}


def parse_override(text: str) -> dict[str, Any]:
    """`a.b=1` as `{"a": {"b": 1}}`. Hydra's `+a.b=1` and `++a.b=1` mean the same."""
    key, equals, source = text.partition("=")
    parts = tuple(key.strip().lstrip("+").split("."))
    if not equals or not all(parts):
        raise InputError(f"{text!r} is not key=value. Give a file with --config")
    value: Any = source
    as_typed = parts[-1] in _PROMPT_KEYS or parts in _PATH_KEYS
    if not as_typed or source == "null" or source.startswith(("'", '"')):
        try:
            value = _parse(source, parts)
        except ValueError as error:
            raise InputError(f"{key}: the value is not YAML ({error}). Put it in quotes") from None
    return nested(parts, value)


def nested(parts: Sequence[str], value: Any) -> dict[str, Any]:
    for part in reversed(parts):
        value = {part: value}
    return value


def _parse(text: str, key: tuple[str, ...]) -> Any:
    """The value of `key`, which is empty for a whole file. Raises ValueError, with a message of one line."""
    loader_class = get_yaml_loader()
    try:
        # Text copied from a web page has these. YAML takes them for letters, which often still parses.
        for token in yaml.scan(text, loader_class):
            plain = token.value if isinstance(token, yaml.ScalarToken) and token.plain else ""
            if plain.startswith(_NO_BREAK_SPACE) or f":{_NO_BREAK_SPACE}" in plain:
                problem = "a no-break space stands where YAML needs a space"
                raise ValueError(f"line {token.start_mark.line + 1}: {problem}")
        loader = loader_class(text)
        if (root := loader.get_single_node()) is None:
            return None
        _keep_spelling(root, key)
        return loader.construct_document(root)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(_problem(error, text)) from None


def _keep_spelling(node: yaml.Node, key: tuple[str, ...]) -> None:
    if key in _TEXT_KEYS:
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if item.tag.removeprefix(_TAG) in ("int", "float", "bool"):
                item.tag = f"{_TAG}str"
    elif isinstance(node, yaml.MappingNode) and len(key) < 3:
        for name, value in node.value:
            _keep_spelling(value, (*key, str(name.value)))


def _problem(error: Exception, text: str) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark)):
        return str(error).splitlines()[0]
    rest = "".join(text.splitlines()[mark.line : mark.line + 1])[mark.column :]
    if rest.startswith("\t"):
        return f"line {mark.line + 1}: a tab stands where YAML needs a space"
    return f"line {mark.line + 1}: {error.problem}" + (f", at {rest[:30]!r}" if rest else "")
