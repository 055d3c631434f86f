"""Which tasks a config names, and their JSON."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rollmesh.config.sources import read_text
from rollmesh.envs.waa.settings import Settings
from rollmesh.errors import InputError
from rollmesh.utils.parsing import parse_json

_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MAX_RANGE = 100_000
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_SUFFIXES = ("-WOS", "-wos", "-2-WOS", "-2-wos", "-WOS-2", "-wos-2")

Step = dict[str, Any]


@dataclass(frozen=True)
class DesktopTask:
    """`source` is the whole JSON, which /evaluate wants back."""

    id: str
    instruction: str
    setup: list[Step]
    evaluator: dict[str, Any]
    source: dict[str, Any]

    @classmethod
    def parse(cls, task_id: str, source: Any) -> Self:
        """Raises ValueError."""
        if not (isinstance(source, dict) and isinstance(text := source.get("instruction"), str) and text.strip()):
            raise ValueError("is not a task: it has no instruction")
        evaluator = source.get("evaluator") or {}
        if not isinstance(evaluator, dict):
            raise ValueError("has an evaluator that is not an object")
        for key, steps in (("config", source.get("config")), ("postconfig", evaluator.get("postconfig"))):
            if steps and not (isinstance(steps, list) and all(_is_step(step) for step in steps)):
                raise ValueError(f"has a {key} that is not a list of steps, each with a type")
        return cls(task_id, text, source.get("config") or [], evaluator, source)

    @property
    def post_steps(self) -> list[Step]:
        return self.evaluator.get("postconfig") or []


def _is_step(step: Any) -> bool:
    return isinstance(step, dict) and isinstance(step.get("type"), str)


def spellings(task_id: str) -> list[str]:
    """The ids that this one may stand for, likeliest first. The server cannot list its own."""
    if not _UUID.fullmatch(task_id):
        return [task_id]
    return [task_id, *(task_id.lower() + suffix for suffix in _SUFFIXES)]


def catalogue(settings: Settings) -> list[Path | str]:
    """The rows: a local file, or an id to ask the evaluate server for."""
    files = _local_files(settings.task_files)
    if not settings.task_id:
        return [files[name] for name in sorted(files)]
    rows: list[Path | str] = []
    for task_id in (match for pattern in settings.task_id for match in _expand(pattern.strip())):
        names = spellings(task_id)
        if _UUID.fullmatch(task_id):
            names += sorted(name for name in files if name.lower().startswith(task_id.lower()))
        rows.append(next((files[name] for name in names if name in files), task_id))
    return list(dict.fromkeys(rows))  # a task listed twice could be both trained on and held out


def read_task(path: Path) -> DesktopTask:
    try:
        return DesktopTask.parse(path.stem, parse_json(read_text(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: line {error.lineno} is not JSON: {error.msg}") from None
    except ValueError as error:
        raise InputError(f"{path} {error}") from None


def _expand(pattern: str) -> list[str]:
    """`a-{8..10}` as a-8, a-9 and a-10. `{08..10}` keeps the zero, as in a shell."""
    ids = [pattern]
    if span := _RANGE.search(pattern):
        numbers = range(int(span[1]), int(span[2]) + 1)
        if not 0 < numbers.stop - numbers.start <= _MAX_RANGE:
            raise InputError(f"task_id {pattern}: a range runs upwards, over at most {_MAX_RANGE} ids")
        width = len(span[1]) if span[1].startswith("0") else 1
        ids = [f"{pattern[: span.start()]}{number:0{width}}{pattern[span.end() :]}" for number in numbers]
    if ids[0].lower().endswith(".json"):
        raise InputError(f"task_id {pattern!r} is a file; give it as task_files")
    if not ids[0].strip(".") or re.search(r"[<>{}/\\,]", ids[0]):
        raise InputError(f"task_id {pattern!r} is not an id, nor one with a range such as {{0..9}}")
    return ids


def _local_files(places: list[str]) -> dict[str, Path]:
    """By id, which is the file's stem, as on the server."""
    files: dict[str, Path] = {}
    for place in (Path(name).expanduser() for name in places):
        if not place.exists():
            raise InputError(f"task_files: {place} does not exist")
        found = [path for path in place.rglob("*") if _is_task_file(path, place)] if place.is_dir() else [place]
        if not found:
            raise InputError(f"task_files: {place} holds no JSON file")
        for path in found:
            if not files.setdefault(path.stem, path).samefile(path):
                raise InputError(f"task_files: {files[path.stem]} and {path} have the same id")
    return files


def _is_task_file(path: Path, folder: Path) -> bool:
    return path.suffix.lower() == ".json" and not any(part.startswith(".") for part in path.relative_to(folder).parts)
