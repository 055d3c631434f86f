"""Reads the rows of a data file, however it was saved: JSON, JSON Lines, CSV or Parquet, gzipped or not."""

import codecs
import csv
import gzip
import io
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from rollmesh.errors import InputError
from rollmesh.utils.parsing import parse_json

MAX_ROW = 64 * 2**20
"""Characters in a row of JSON or a cell of CSV."""
_CHUNK = 2**16
_TITLE_LINES = 30
_DELIMITERS = ",;\t|"
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined end to end have a BOM in the middle
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


@dataclass(frozen=True)
class Columns:
    """Names match whatever their letter case, spaces and punctuation. Only with `others` are the rest read."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Another name -> a column, for files that lack the column under its own."""
    others: bool = False

    def find(self, names: Sequence[str]) -> dict[str, list[int]]:
        """The places at which each column stands."""
        places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            places.setdefault(_plain(name), []).append(place)
        found = {column: places[_plain(alias)] for alias, column in self.aliases.items() if _plain(alias) in places}
        return found | {
            item: places[_plain(item)] for item in (*self.required, *self.optional) if _plain(item) in places
        }

    def place(self, names: Sequence[str], where: str) -> dict[str, int]:
        found = self.find(names)
        if missing := [column for column in self.required if column not in found]:
            present = ", ".join(repr(name[:40]) for name in names[:12] if name.strip())
            raise InputError(f"{where}: there is no {missing[0]!r} among {present or 'the columns'}")
        for column, (first, *others) in found.items():
            if others:
                raise InputError(f"{where}: {column!r} is there twice, as {names[first]!r} and {names[others[0]]!r}")
        chosen = {column: places[0] for column, places in found.items()}
        for place, name in enumerate(names) if self.others else ():
            if name.strip() and place not in chosen.values() and chosen.setdefault(name.strip(), place) != place:
                raise InputError(f"{where}: {name.strip()!r} is there twice")
        return chosen


@dataclass(frozen=True)
class Row:
    where: str
    """The file and the line, to start a message with."""
    values: Mapping[str, Any]
    semicolons: bool = False
    """Spreadsheets separate cells so where the comma is the decimal mark."""

    def text(self, column: str, default: str | None = None) -> str:
        value = self.values.get(column)
        if _blank(value):
            if default is None:
                raise InputError(f"{self.where}: {column!r} is empty")
            return default
        if isinstance(value, Mapping | list | bytes):
            raise InputError(f"{self.where}: {column!r} should be text, not {value!r:.40}")
        text = str(value).encode(errors="replace").decode()  # scraped text holds halves of emoji
        return re.sub(r"\r\n?", "\n", text).strip()


def read_rows(path: Path, columns: Columns, encoding: str | None = None) -> Iterator[Row]:
    """The rows that are not blank. The content decides the format, as JSON Lines is often named `.json`."""
    with _opened(path) as file:
        if file.read(4) == b"PAR1":
            yield from _parquet_rows(path, columns)
            return
        with _as_text(file, path, encoding) as text:
            suffix, start = path.suffix.lower(), text.read(_CHUNK).lstrip()
            text.seek(0)
            if ".json" in suffix or (start.startswith(("{", "[")) and suffix not in (".csv", ".tsv")):
                yield from _json_rows(text, path, columns)
            else:
                yield from _csv_rows(text, path, columns)


def read_json(path: Path, encoding: str | None = None) -> Any:
    """A file that holds one JSON value."""
    with _opened(path) as file, _as_text(file, path, encoding) as text:
        try:
            return parse_json(text.read())
        except json.JSONDecodeError as error:
            raise _not_json(path, error.lineno, error) from None


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # type: ignore[misc]
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except RecursionError:
        raise InputError(f"{path}: its values are nested too deeply") from None


@contextmanager
def _as_text(file: IO[bytes], path: Path, encoding: str | None) -> Iterator[IO[str]]:
    file.seek(0)
    head = file.read(32)
    file.seek(0)
    for start, what in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise InputError(f"{path}: this is {what}")
    detected = json.detect_encoding(head)  # by the BOM, or else by where the zero bytes are
    text = io.TextIOWrapper(file, encoding if encoding and detected == "utf-8" else detected)
    try:
        yield text
    except UnicodeError:
        raise _undecodable(path, text.encoding) from None


def _undecodable(path: Path, encoding: str) -> InputError:
    """Guessing among the 8-bit encodings would change questions without a word."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with _opened(path) as file:
        try:
            for chunk in file:
                line += decoder.decode(chunk).count("\n")
        except UnicodeError:
            pass
    name = encoding.upper().removesuffix("-SIG")
    return InputError(f"{path}: line {line}: this is not {name} text. Save it as UTF-8, or set encoding, as to cp1252")


def _csv_rows(text: IO[str], path: Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    above, delimiter, header = _header([line[:_CHUNK] for line in _first_lines(text)], path, columns)
    places = columns.place(header, f"{path}: line {above}")
    width = max(place for place, name in enumerate(header) if name.strip()) + 1
    text.seek(0)
    reader = csv.reader(itertools.islice(text, above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    overlong, regular = None, False  # blank cells past the header are padding only if every row has them
    while True:
        where = f"{path}: line {above + reader.line_num + 1}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(f"{where}: a cell is longer than {MAX_ROW:,} characters") from None
            problem = (
                "text follows a quote that opened a cell"
                if "expected" in str(error).split()
                else "a quote is not closed"
            )
            raise InputError(f'{where}: {problem}. Put such a cell in quotes, and write " as "" inside it') from None
        if all(map(_blank, cells)) or list(map(_plain, cells[:width])) == list(map(_plain, header[:width])):
            continue
        overlong = overlong or (where if len(cells) > len(header) else None)
        regular |= len(cells) <= len(header)
        if (filled := not all(map(_blank, cells[width:]))) or (overlong and regular):
            where = where if filled else overlong or where
            raise InputError(
                f"{where}: the row has more cells than the header's {width}. Put quotes around one with {delimiter!r}"
            )
        cells = [cell.strip() for cell in cells] if columns.others else cells  # these reach the user's code as they are
        yield Row(where, {name: cells[at] for name, at in places.items() if at < len(cells)}, delimiter == ";")


def _first_lines(text: IO[str]) -> Iterator[str]:
    written = 0
    while written < _TITLE_LINES and (line := text.readline(MAX_ROW)):
        written += bool(line.strip())
        yield line


def _header(lines: Sequence[str], path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the most columns, so that titles above it are passed over, and its delimiter.

    The names that are asked for decide. `csv.Sniffer` counts characters, so a title or a comma in a name misleads it.
    """
    readings = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not readings:
        raise InputError(f"{path}: the file is empty")
    required = set(columns.required)
    return max(readings, key=lambda reading: (len(required & columns.find(reading[2]).keys()), -reading[0]))


def _json_rows(text: IO[str], path: Path, columns: Columns) -> Iterator[Row]:
    for line, value, listed in _json_values(text, path):
        where = f"{path}: line {line}"
        if not listed and (rows := _unwrapped(value, columns)) is not None:
            for number, row in enumerate(rows, 1):
                yield from _json_row(row, f"{path}: row {number}", columns)
        else:
            yield from _json_row(value, where, columns)


def _json_row(value: Any, where: str, columns: Columns) -> Iterator[Row]:
    if not isinstance(value, _Object | None):
        raise InputError(f"{where}: a row should be an object, not {value!r:.40}")
    if value and not all(map(_blank, value.values())):
        places = columns.place(value.names, where)
        yield Row(where, {name: value[value.names[at]] for name, at in places.items()})


def _unwrapped(value: Any, columns: Columns) -> Iterable[Any] | None:
    """The rows of `{"data": [...]}`, or of a table written column by column, as pandas does by default."""
    if not isinstance(value, _Object):
        return None
    if not (found := columns.find(value.names)).keys() >= set(columns.required):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], _Object)]
        return lists[0] if len(lists) == 1 else None
    required = [value[value.names[found[name][0]]] for name in columns.required]
    if not all(isinstance(item, dict | list) and not _is_chat(item) for item in required):
        return None
    table = {name: dict(enumerate(item)) if isinstance(item, list) else item for name, item in value.items()}
    table = {name: cells for name, cells in table.items() if isinstance(cells, dict)}
    keys = dict.fromkeys(key for cells in table.values() for key in cells)
    return (_Object([(name, cells.get(key)) for name, cells in table.items()]) for key in keys)


def _is_chat(value: Any) -> bool:
    """A message or a list of them is one row's value, and no column."""
    return "role" in value if isinstance(value, dict) else all(isinstance(item, dict) for item in value)


class _Object(dict[str, Any]):
    """Remembers a key that was given twice."""

    def __init__(self, pairs: Sequence[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.names = [name for name, _ in pairs]


def _json_values(text: IO[str], path: Path) -> Iterator[tuple[int, Any, bool]]:
    """Each value at the top or in a list there, with its line and which of the two.

    A catalogue may be gigabytes, too much for `json.load`. ijson streams, but gives no lines and refuses Python's NaN.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_Object)
    buffer, at, line, listed = "", 0, 1, False
    while True:
        start = gap.end() if (gap := _BETWEEN_ROWS.match(buffer, at)) else at
        line, at = line + buffer.count("\n", at, start), start
        if at == len(buffer):
            buffer, at = text.read(_CHUNK), 0
            if not buffer and listed:
                raise InputError(f"{path}: line {line}: the file ends before its list does. Was it cut short?")
            if not buffer:
                return
        elif buffer[at] == ("]" if listed else "["):
            at, listed = at + 1, not listed
        else:
            try:
                value, end = decoder.raw_decode(buffer, at)
            except json.JSONDecodeError as error:
                # Only an error at the buffer's end can come of the chunk ending there.
                cut = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if cut and len(buffer) - at > MAX_ROW:
                    raise InputError(f"{path}: line {line}: the row is longer than {MAX_ROW:,} characters") from None
                if not (cut and (more := text.read(max(_CHUNK, len(buffer) - at)))):
                    raise _not_json(path, line + buffer.count("\n", at, _culprit(error)), error) from None
                buffer, at = buffer[at:] + more, 0
                continue
            except ValueError as error:
                raise InputError(f"{path}: line {line}: {str(error).partition(':')[0]}") from None
            yield line, value, listed
            line, at = line + buffer.count("\n", at, end), end


def _culprit(error: json.JSONDecodeError) -> int:
    """A row that lacks its end is only found out where the next one starts."""
    before = error.doc[: error.pos]
    return len(before.rstrip()) if error.doc[error.pos : error.pos + 1] in ("{", "") else error.pos


def _not_json(path: Path, line: int, error: json.JSONDecodeError) -> InputError:
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    return InputError(f"{path}: line {line}: this is not JSON ({problem}" + (f", at {rest!r})" if rest else ")"))


def _parquet_rows(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            chosen = {name: names[at] for name, at in columns.place(names, str(path)).items()}
            batches = file.iter_batches(1024, columns=list(chosen.values()))
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if not all(map(_blank, row.values())):
                    yield Row(f"{path}: row {number}", {name: row[there] for name, there in chosen.items()})
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: this Parquet file is broken ({str(error).splitlines()[0]})") from None


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name[:200].casefold())


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))
