"""Writes rows that were given in Python to a file, which other processes and later commands can read."""

import base64
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import PIL.Image

from rollmesh.errors import InputError
from rollmesh.utils.redaction import describe


def as_path(data: Any, key: str, cache: Path) -> str | list[str]:
    """A path or a name stays as it is. Equal rows get the same file in `cache`, so that a script resumes its run."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    listed = isinstance(data, list | tuple)
    if listed and data and all(isinstance(item, str | os.PathLike) for item in data):
        return list(map(os.fspath, data))
    import datasets

    if isinstance(data, datasets.DatasetDict):
        raise InputError(f"{key}: choose one of its splits: {', '.join(map(str, data))}")
    if not (listed or isinstance(data, datasets.Dataset)):
        kinds = "a path, a name on the hub, a list of mappings or a datasets.Dataset"
        raise InputError(f"{key} should be {kinds}, not {type(data).__name__}")
    if not len(data):
        raise InputError(f"{key} has no rows")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=cache) as scratch:
        made = Path(scratch, "rows")
        name = _write_list(data, key, made) if listed else _write_dataset(data, key, made)
        if not (cache / name).exists():
            made.rename(cache / name)
    return str(cache / name)


def _write_list(rows: Sequence[Any], key: str, path: Path) -> str:
    with path.open("w", encoding="ascii") as file:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise InputError(f"{key}[{number}] should be a mapping of columns to values, not {row!r:.60}")
            try:
                file.write(json.dumps(dict(row), default=_as_json) + "\n")
            except (TypeError, ValueError) as error:
                raise InputError(f"{key}[{number}]: {error}") from None
    return f"{_digest(path)}.jsonl"


def _write_dataset(data: Any, key: str, path: Path) -> str:
    """Named by its content: a data set's own fingerprint may be drawn at random."""
    if data.format["type"] == "custom":
        raise InputError(f"{key} has a transform, which is not applied here; use its map method")
    try:
        data.with_format(None).to_parquet(path)
    except Exception as error:
        raise InputError(f"{key} cannot be written to a file: {describe(error).splitlines()[0]}") from None
    return f"{_digest(path)}.parquet"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _as_json(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        value.convert("RGB").save(buffer := io.BytesIO(), "PNG")
        value = buffer.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a row holds what JSON can, images and arrays, but no {type(value).__name__}")
