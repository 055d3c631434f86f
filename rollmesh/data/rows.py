"""A data set's rows, by number. `datasets` converts a file to Arrow once, and every process maps that into memory."""

import bisect
import glob
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmesh.config.explain import nearest
from rollmesh.data.tables import Columns, read_rows
from rollmesh.errors import InputError
from rollmesh.utils.redaction import describe

SAVED_MARKER = "state.json"
"""In a folder that `Dataset.save_to_disk` wrote."""
_BATCH = 256


@dataclass(frozen=True)
class _Part:
    path: Path
    size: int
    columns: Sequence[str]
    read: Callable[[int], dict[str, Any]]
    scan: Callable[[Sequence[str]], Iterator[dict[str, Any]]]
    """Every row, with at least those of these columns that it has. Images stay encoded."""


class Rows:
    """The rows of several files, one after another. Each row has all their columns, with None for those it lacks."""

    def __init__(self, paths: Sequence[Path], required: str, encoding: str | None = None) -> None:
        self._parts = [_open(path, required, encoding) for path in paths]
        self.starts = [0, *itertools.accumulate(part.size for part in self._parts)]
        self.columns = list(dict.fromkeys(name for part in self._parts for name in part.columns))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        part, number = self._find(index)
        return dict.fromkeys(self.columns) | part.read(number)

    def digests(self, columns: Sequence[str]) -> list[str]:
        """For each row, a hash of these columns. It is the same in every file format."""
        rows = (row for part in self._parts for row in part.scan(columns))
        values = (_comparable({name: row.get(name) for name in columns}) for row in rows)
        return [hashlib.blake2b(repr(value).encode(), digest_size=16).hexdigest() for value in values]

    def column(self, name: str) -> Iterator[Any]:
        return (row.get(name) for part in self._parts for row in part.scan([name]))

    def place(self, index: int) -> tuple[Path, int]:
        """The row's file, and its number there, from 1."""
        part, number = self._find(index)
        return part.path, number + 1

    def columns_at(self, index: int) -> Sequence[str]:
        """Those that the row's own file has."""
        return self._find(index)[0].columns

    def _find(self, index: int) -> tuple[_Part, int]:
        at = bisect.bisect_right(self.starts, index) - 1
        return self._parts[at], index - self.starts[at]


def _comparable(value: Any) -> Any:
    """Without empty fields, which Parquet adds to give all messages the same ones, and without stray white space."""
    if isinstance(value, dict):
        return sorted((key, _comparable(item)) for key, item in value.items() if item not in (None, "", []))
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return value.strip().replace("\r\n", "\n") if isinstance(value, str) else value


def _open(path: Path, required: str, encoding: str | None) -> _Part:
    import datasets

    try:
        if path.is_dir():
            return _typed(path, datasets.load_from_disk(str(path)).with_format(None), required)
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        if is_parquet:
            return _typed(path, datasets.Dataset.from_parquet(glob.escape(str(path))), required)
        return _untyped(path, required, encoding)
    except InputError:
        raise
    except Exception as error:
        if isinstance(cause := error.__cause__ or error, InputError):
            raise cause from None
        raise InputError(f"{path}: cannot read its rows ({describe(cause).splitlines()[0]})") from None


def _typed(path: Path, table: Any, required: str) -> _Part:
    if required not in table.column_names:
        raise InputError(f"{path}: there is no column {required!r}{nearest(required, table.column_names)}")
    if missing := table.data.column(required).null_count:
        raise InputError(f"{path}: {required!r} is empty in {missing} row(s)")

    def scan(columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        chosen = table.select_columns([name for name in table.column_names if name in columns])
        for batch in chosen.with_format("arrow").iter(_BATCH):
            yield from batch.to_pylist()

    return _Part(path, len(table), table.column_names, table.__getitem__, scan)


def _untyped(path: Path, required: str, encoding: str | None) -> _Part:
    """JSON and CSV. Each row is kept as JSON, since a column's one type would turn 7 into 7.0, or "007" into 7."""
    import datasets

    def records() -> Iterator[dict[str, str]]:
        empty = True
        for row in read_rows(path, Columns([required], others=True), encoding):
            if not row.values.get(required):
                raise InputError(f"{row.where}: {required!r} is empty")
            empty = False
            yield {"row": json.dumps(row.values), "columns": json.dumps(list(row.values))}
        if empty:
            raise InputError(f"{path}: there are no rows")

    status = path.stat()
    version = repr((str(path.resolve()), status.st_size, status.st_mtime_ns, required, encoding))
    table = datasets.Dataset.from_generator(records, fingerprint=hashlib.sha256(version.encode()).hexdigest()[:32])
    columns = list(dict.fromkeys(name for names in table.unique("columns") for name in json.loads(names)))

    def scan(_: Sequence[str]) -> Iterator[dict[str, Any]]:
        for batch in table.select_columns("row").iter(_BATCH):
            yield from map(json.loads, batch["row"])

    return _Part(path, len(table), columns, lambda index: json.loads(table[index]["row"]), scan)
