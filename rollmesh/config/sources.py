"""Reads YAML files and key=value arguments into plain mappings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rollmesh.config.omegaconf_compat import yaml_loader
from rollmesh.errors import InputError
from rollmesh.utils.parsing import as_yaml_errors

# On the command line these take their value as typed: a prompt often holds ": " or " #", which YAML would act on.
_PROMPT_KEYS = {"system_prompt", "reply_prefix", "reply_suffix"}
_PATH_KEYS = {
    ("run", "dir"),
    ("run", "init_from"),
    ("run", "name"),
    ("run", "project"),
    ("run", "group"),
    ("project_name",),
    ("trainer", "project_name"),
    ("model", "path"),
    ("model", "chat_template"),
    ("model_path",),
    ("experiment_name",),
    ("trainer", "experiment_name"),
    ("trainer", "default_local_dir"),
    ("actor_rollout_ref", "model", "path"),
    ("critic", "model", "path"),
}
# Here a value keeps its spelling, where YAML would read 2026.10 as 2026.1 and 007 as 7.
_TEXT_KEYS = {*_PATH_KEYS, ("engine", "replies")}

MAX_YAML_BYTES = 4 * 2**20
_VALUE_BYTES = 200  # what any value counts for when an alias repeats it, beside its text

_TAG = "tag:yaml.org,2002:"
_NO_BREAK_SPACE = "\xa0"


def read_text(path: Path, limit: int | None = None) -> str:
    """`limit` is in bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if limit is None else limit + 1)
        if limit is not None and len(data) > limit:
            raise InputError(f"{path}: the file is larger than {limit / 2**20:g} MiB")
        return data.decode(json.detect_encoding(data))  # by the BOM, or else by where the zero bytes are
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, errors="replace").count("\n") + 1
        problem = f"byte {error.start} is not text in {error.encoding.upper()}"
        raise InputError(f"{path}: line {line}: {problem}. Save the file as UTF-8") from None


def read_mapping(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_YAML_BYTES)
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
    as_typed = parts[-1] in _PROMPT_KEYS or parts in _PATH_KEYS or parts[-2:] == ("agent_config", "prompt")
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
    loader_class = yaml_loader()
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
        _check_aliases(text, loader_class)
        _keep_spelling(root, key)
        with as_yaml_errors():
            return loader.construct_document(root)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(_problem(error, text)) from None


def _check_aliases(text: str, loader_class: Any) -> None:
    """The loader's own check counts a long text as one value, and comes after our walk through the repeats."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = repeated = 0
    for event in yaml.parse(text, loader_class):
        if isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, MAX_YAML_BYTES + 1)  # one that is still open holds itself
            total, repeated = total + size, repeated + size
            if repeated > MAX_YAML_BYTES:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise ValueError(f"line {line}: aliases such as *{event.anchor} expand too far")
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _VALUE_BYTES + len(event.value)
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += _VALUE_BYTES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before


def _keep_spelling(node: yaml.Node, key: tuple[str, ...]) -> None:
    if key in _TEXT_KEYS:
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if item.tag.removeprefix(_TAG) in ("int", "float", "bool"):
                item.tag = f"{_TAG}str"
    elif isinstance(node, yaml.MappingNode) and len(key) < 3:
        for name, value in node.value:
            _keep_spelling(value, (*key, str(name.value)))


def _problem(error: Exception, text: str) -> str:
    if isinstance(error, yaml.reader.ReaderError) and error.character >= 0:
        line = text.partition(chr(error.character))[0].count("\n") + 1
        return f"line {line}: YAML does not allow the control character {chr(error.character)!r}"
    if not (isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark)):
        return str(error).splitlines()[0]
    rest = "".join(text.splitlines()[mark.line : mark.line + 1])[mark.column :]
    if rest.startswith("\t"):
        return f"line {mark.line + 1}: a tab stands where YAML needs a space"
    if "quoted scalar" in str(error.context):
        if "escape" in str(error.problem) or "hexdecimal" in str(error.problem):
            return f"line {mark.line + 1}: in double quotes a backslash starts an escape. Use single quotes"
        if error.context_mark:
            return f"line {error.context_mark.line + 1}: a quote is not closed"
    if "another document" in str(error.problem):
        return f"line {mark.line + 1}: --- starts a second document, and a file holds one"
    return f"line {mark.line + 1}: {error.problem}" + (f", at {rest[:30]!r}" if rest else "")
