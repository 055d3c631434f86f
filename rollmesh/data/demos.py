"""Reads demonstrations: chat data in a file or on the hub, or the successful episodes in a run's folder."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rollmesh.data.rows import SAVED_MARKER, Rows
from rollmesh.data.sources import Source
from rollmesh.errors import EnvFault, InputError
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
    """`task` and `item` say where it was played, if that is known."""

    said: Sequence[Said]
    tools: Sequence[Mapping[str, Any]] | None
    task: str | None
    item: int | None
    failed: bool


class Demos:
    """The demonstrations of one source, by number."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rows: Rows | list[dict[str, Any]]
        path = durable(name) if is_url(name) or not Path(name).expanduser().exists() else Path(name).expanduser()
        if is_url(name) or (path / MARKER).exists():
            # A training run's evaluations are held out. An evaluation has nothing else, and its items are checked.
            self._rows = read_chats(path, RunFolder(path).kind() or "train")
            if not self._rows:
                raise InputError(f"data.demos: {name} holds no successful episode")
        else:
            self._rows = Rows(_files(str(path) if path.exists() else name), "messages")

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, index: int) -> str:
        if isinstance(self._rows, Rows):
            return "{}: row {}".format(*self._rows.place(index))
        return f"{self._name}: a success of step {self._rows[index]['step']}, on item {self._rows[index]['item']}"

    def __getitem__(self, index: int) -> Demo:
        """Raises `InputError`, which does not say where."""
        folder = self._rows.place(index)[0].parent if isinstance(self._rows, Rows) else Path()
        try:
            return _parsed(self._rows[index], lambda name: folder / name if (folder / name).exists() else Path(name))
        except EnvFault as fault:
            raise InputError(str(fault)) from None


def _files(name: str) -> list[Path]:
    if Path(name, SAVED_MARKER).exists():
        return [Path(name)]
    try:
        return Source(dataset_path=name).files()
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
    return Demo(said, tools or None, row.get("task"), int(item) if item.isdecimal() else None, failed)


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
