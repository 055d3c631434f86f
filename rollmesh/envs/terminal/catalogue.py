"""Finds the tasks at a path: a task folder, a folder of them, SETA's table, or the samples."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rollmesh.data.sources import once
from rollmesh.data.tables import Columns, read_rows
from rollmesh.envs.terminal.files import within
from rollmesh.envs.terminal.formats import MARKS, read_task
from rollmesh.envs.terminal.samples import SAMPLES, sample_folder
from rollmesh.envs.terminal.settings import Settings
from rollmesh.envs.terminal.task import TerminalTask
from rollmesh.errors import InputError

COLUMNS = Columns(("task_path",), ("task_name", "instruction"))
_TRACES = (*MARKS, "run-tests.sh", "instruction.md", "solution.sh")  # so that a task without its config is named too
_DEPTH = 4


@dataclass(frozen=True)
class Catalogue:
    tasks: list[TerminalTask]
    skipped: dict[str, str]
    """A task's name -> the reason."""


def survey(settings: Settings) -> Catalogue:
    path, found = locate(settings.path), Catalogue([], {})
    for name, folder, instruction in _in_folder(path) if path.is_dir() else _in_table(path, settings):
        try:
            if isinstance(folder, InputError):
                raise folder
            task = read_task(name, folder, settings)
            found.tasks.append(replace(task, instruction=instruction or task.instruction))
        except InputError as error:
            found.skipped[name] = str(error)
    if not (found.tasks or found.skipped):
        raise InputError(f"{path} holds no task: a task is a folder with {' or '.join(MARKS)}")
    return found


def tasks_of(settings: Settings) -> list[TerminalTask]:
    """All of them. Leaving some out without a word would change what a run trains on."""
    return _tasks_of(settings.model_dump_json())


@once
def _tasks_of(key: str) -> list[TerminalTask]:
    found = survey(Settings.model_validate_json(key))
    for name, reason in found.skipped.items():
        others = f". `rollmesh dataset` makes a table without such tasks, of which there are {len(found.skipped)}"
        raise InputError(f"{name}: {reason}{others if found.tasks else ''}")
    return found.tasks


def locate(name: str) -> Path:
    if (path := Path(os.path.expanduser(name))).exists():
        return path.resolve()
    if name in SAMPLES:
        return sample_folder(SAMPLES[name])
    raise InputError(f"path: there is no file or folder {path.absolute()}")


Entry = tuple[str, Path | InputError, str]
"""A name, its folder, and an instruction that replaces the folder's."""


def _in_folder(root: Path) -> Iterator[Entry]:
    def search(folder: Path, depth: int) -> Iterator[Entry]:
        name = folder.relative_to(root).as_posix() if depth else folder.name
        if any(os.path.lexists(folder / mark) for mark in (_TRACES if depth else MARKS)):
            yield name, _inside(root, folder, "the link"), ""
        elif depth < _DEPTH and not folder.is_symlink():
            for child in sorted(folder.iterdir()):
                if child.is_dir() and not child.name.startswith("."):
                    yield from search(child, depth + 1)

    return search(root, 0)


def _in_table(table: Path, settings: Settings) -> Iterator[Entry]:
    """SETA keeps its table in dataset/NAME_convert/, with paths that start from dataset/."""
    roots = [Path(settings.root).expanduser().resolve()] if settings.root else [table.parent, table.parent.parent]
    for row in read_rows(table, COLUMNS):
        path = row.text("task_path")
        root = next((root for root in roots if os.path.isdir(root / path)), None)
        missing = InputError(f"there is no folder {path} in {' or '.join(map(str, roots))}; `root` says where to look")
        folder = _inside(roots[-1], root / path, f"{row.where}: task_path {path}") if root else missing
        yield row.text("task_name", Path(path).name), folder, row.text("instruction", "")


def _inside(root: Path, folder: Path, what: str) -> Path | InputError:
    try:
        return within(root, folder, what)
    except InputError as error:
        return error
