"""AgentItemId files: rows such as {"item_id": "textcraft_31"}, as a JSON array or one to a line."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollmesh.config.sources import read_text
from rollmesh.envs.agentgym.dialects import DIALECTS
from rollmesh.errors import InputError
from rollmesh.utils.parsing import parse_json


def read_items(file: str, name: str) -> tuple[int, ...]:
    """The numbers, in order and without repeats: one of those could be both held out and trained on."""
    path = Path(file).expanduser()
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return _read(path.absolute(), name, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=16)
def _read(path: Path, name: str, _version: tuple[int, int]) -> tuple[int, ...]:
    numbers = dict.fromkeys(_number(row, name, f"{path}: {place}") for place, row in _rows(path))
    if not numbers:
        raise InputError(f"{path}: lists no item")
    return tuple(numbers)


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    def parse(text: str, first_line: int) -> Any:
        try:
            return parse_json(text)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}: line {first_line + error.lineno - 1}: not JSON ({error.msg})") from None

    text = read_text(path)
    if text.lstrip().startswith("["):
        yield from ((f"row {index}", row) for index, row in enumerate(parse(text, 1), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        yield from ((f"line {index}", parse(line, index)) for index, line in lines if line.strip())


def _number(row: Any, name: str, place: str) -> int:
    values = [value for key, value in row.items() if key.lower() == "item_id"] if isinstance(row, dict) else [row]
    match = re.fullmatch(r"(?:(.*)_)?([0-9]{1,18})", str(values[0]).strip()) if len(values) == 1 else None
    if not match:
        raise InputError(f'{place}: should be like {{"item_id": "{name}_31"}}, not {json.dumps(row):.80}')
    if (owner := (match[1] or name).lower()) != name and owner in DIALECTS:
        raise InputError(f"{place}: {match[0]} is an item of {owner}, and the task's name is {name}")
    return int(match[2])
