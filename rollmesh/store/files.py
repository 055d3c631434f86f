"""Writes that a kill or a power cut cannot leave half done."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from rollmesh.errors import InputError
from rollmesh.utils.parsing import parse_json

FORMAT = 1
"""The version of the run folder, its episodes and its checkpoints."""

MARKER = "run.json"
MANIFEST = "checkpoint.json"
LOCK = ".lock"
EPISODE_LOG = "episode-log"


@contextmanager
def held(folder: Path, name: str) -> Iterator[None]:
    """Keep other commands out of the folder, making it if need be. `name` is what the user calls it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(f"run.dir: cannot write to {folder}: {error.strerror}") from None
    try:
        if not lock_descriptor(fd, blocking=False):
            raise InputError(f"run.dir: another command is running in {name}")
        yield
    finally:
        os.close(fd)


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        error.filename = error.filename or str(path)  # a failed write does not say which disk is full
        raise
    sync(path.parent)


def append_line(path: Path, value: Any) -> None:
    append_text(path, to_lines([value]))


def append_text(path: Path, text: str) -> None:
    """Where the disk takes only a part of it, none stays."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, size)
        error.filename = error.filename or str(path)
        raise


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN: in a top-level value, one becomes null."""
    if isinstance(value, dict):
        value = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in value.items()}
    return json.dumps(value, indent=indent) + "\n"


def to_lines(values: Iterable[Any]) -> str:
    return "".join(map(to_json, values))


def read_lines(path: Path, skip_damaged: bool = False) -> list[dict[str, Any]]:
    """The objects in a JSON Lines file, if it exists, less a last line that was being written."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    values = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                if not isinstance(value := parse_json(line), dict):
                    raise ValueError("not an object")
                values.append(value)
        except ValueError:
            if number < len(lines) and not skip_damaged:
                raise InputError(f"{path}: line {number} is damaged") from None
    return values


def read_versioned(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Raises ValueError or OSError for a damaged file."""
    value = parse_json(path.read_bytes())
    if not (isinstance(value, dict) and isinstance(value.get("format"), int)):
        raise ValueError("it states no format")
    if value["format"] > newest:
        raise InputError(f"{path} is in format {value['format']}, from a newer rollmesh; this one reads up to {newest}")
    return value
