"""Reads demonstrations: chat data in a file or on the hub, or the successful episodes in a run's folder."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rollmesh.config import load_config
from rollmesh.data.rows import SAVED_MARKER, Rows
from rollmesh.data.sources import Source
from rollmesh.errors import InputError
from rollmesh.harness.messages import from_messages
from rollmesh.store.chats import read_chats
from rollmesh.store.files import MARKER
from rollmesh.store.folder import RunFolder
from rollmesh.store.paths import durable
from rollmesh.store.s3.client import is_url
from rollmesh.types import Observation
from rollmesh.utils.parsing import parse_json


class Said(NamedTuple):
    """A message. An assistant's is imitated unless its `weight` is 0, as in OpenAI's format for fine-tuning."""

    message: Observation
    thoughts: str
    imitated: bool


@dataclass(frozen=True)
class Demo:
    """`task` and `item` say where it was played, if that is known. `reply_prefix` is the environment's own."""

    said: Sequence[Said]
    tools: Sequence[Mapping[str, Any]] | None
    task: str | None
    item: int | None
    failed: bool
    reply_prefix: str


class Demos:
    """The demonstrations of one source, by number."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rows = _successes(folder) if (folder := _run_folder(name)) else Rows(_files(name), "messages")

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, index: int) -> str:
        if isinstance(self._rows, Rows):
            return "{}: row {}".format(*self._rows.place(index))
        return f"{self._name}: a success of step {self._rows[index]['step']}, on item {self._rows[index]['item']}"

    def __getitem__(self, index: int) -> Demo:
        """Raises `InputError` or `EnvFault`, which do not say where."""
        folder = self._rows.place(index)[0].parent if isinstance(self._rows, Rows) else Path()
        return _parsed(self._rows[index], lambda name: folder / name if (folder / name).exists() else Path(name))


def demo_files(name: str) -> list[Path]:
    """Those that a source's demonstrations come from."""
    return sorted(folder.path.glob("episodes/*.jsonl")) if (folder := _run_folder(name)) else _files(name)


def _run_folder(name: str) -> RunFolder | None:
    path = _located(name)
    return RunFolder(path) if is_url(name) or (path / MARKER).exists() else None


def _located(name: str) -> Path:
    """In a job's working folder, or else where its results go."""
    return path if not is_url(name) and (path := Path(name).expanduser()).exists() else durable(name)


def _successes(folder: RunFolder) -> list[dict[str, Any]]:
    """Those of training; or of an evaluation that was asked for other items than the held-out ones."""
    side = folder.kind() or "train"
    if side == "eval" and load_config([str(folder.path / "config.yaml")], training=False).eval.rows == "held_out":
        raise InputError(f"data.demos: {folder.name} played held-out items; evaluate again with eval.rows=train")
    if not (rows := read_chats(folder.path, side)):
        raise InputError(f"data.demos: {folder.name} holds no successful episode")
    return rows


def _files(name: str) -> list[Path]:
    path = _located(name)
    if (path / SAVED_MARKER).exists():
        return [path]
    try:
        return Source(dataset_path=str(path) if path.exists() else name).files()
    except InputError as error:
        raise InputError(f"data.demos: {str(error).removeprefix('dataset_path: ')}") from None


def _parsed(row: Mapping[str, Any], locate: Callable[[str], Path]) -> Demo:
    messages, tools = _listed(row, "messages"), _listed(row, "tools")
    images = row.get("images") or row.get("image") or []
    shown = from_messages(messages, images if isinstance(images, list) else [images], locate).messages
    said = [
        Said(message, _thoughts(given), message.role == "assistant" and given.get("weight") != 0)
        for message, given in zip(shown, messages, strict=True)
    ]
    item = str(row.get("item"))
    failed = str(row.get("success")).lower() in ("false", "0")
    task, prefix = row.get("task"), str(row.get("reply_prefix") or "")
    return Demo(said, tools or None, task, int(item) if item.isdecimal() else None, failed, prefix)


def _listed(row: Mapping[str, Any], column: str) -> list[Any]:
    """A table may hold a list as JSON."""
    value = row.get(column) or []
    with suppress(ValueError):
        value = parse_json(value) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise InputError(f"{column!r} should be a list, not {value!r:.60}")
    return value


def _thoughts(message: Mapping[str, Any]) -> str:
    return str(next(filter(None, map(message.get, ("reasoning_content", "reasoning", "thinking"))), ""))
