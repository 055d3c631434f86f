"""A task's files are a stranger's. Nothing here follows them out of their folder, or unpacks anything on the host."""

import hashlib
import io
import os
import re
import stat
import tarfile
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from rollmesh.config.explain import explain
from rollmesh.errors import InputError
from rollmesh.utils.parsing import parse_yaml

MAX_TEXT = 2**20
MAX_VALUES = 100_000
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(?:ext-.*\n)*oid sha256:")
_MAX_POINTER = 1024

Model = TypeVar("Model", bound=BaseModel)
Files = dict[str, tuple[int, bytes | str | None]]
"""A relative path -> its mode, and a file's content, a link's target, or None for a folder."""


class Lenient(BaseModel):
    """Part of a file whose other keys, such as its author, do not matter."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)


def walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders.sort()
        yield from (Path(parent, name) for name in [*folders, *sorted(names)])


def vet(folder: Path) -> None:
    for path in walk(folder):
        mode, name = path.lstat().st_mode, path.relative_to(folder)
        if stat.S_ISLNK(mode):
            within(folder, path, f"the link {name}")
        elif not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise InputError(f"{name} is neither a file nor a folder")
        elif stat.S_ISREG(mode) and path.stat().st_size < _MAX_POINTER and _LFS_POINTER.match(path.read_bytes()):
            raise InputError(f"{name} is a Git LFS pointer, and not the file; fetch it with `git lfs pull`")


def within(folder: Path, path: Path, what: str) -> Path:
    """The real path. `folder` is real already."""
    if not (real := Path(os.path.realpath(path))).is_relative_to(folder):
        raise InputError(f"{what} leads out of {folder.name}/")
    return real


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"there is no {path.name}")
    if path.stat().st_size > MAX_TEXT:
        raise InputError(f"{path.name} is larger than {MAX_TEXT:,} bytes")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path.name} is not UTF-8 text") from None


def read_data(path: Path) -> Any:
    """YAML or TOML."""
    try:
        data = (tomllib.loads if path.suffix == ".toml" else parse_yaml)(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path.name} cannot be read: {' '.join(str(error).split())[:200]}") from None
    values = [data]
    for value in values:  # a few lines of YAML's aliases can stand for billions
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(values) > MAX_VALUES:
            raise InputError(f"{path.name} holds more than {MAX_VALUES:,} values")
    return data


def parse(model: type[Model], data: Any, name: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        unknown = [problem["loc"] for problem in error.errors() if problem["type"] == "extra_forbidden"]
        problem = f"{'.'.join(map(str, unknown[0]))} is not supported" if unknown else explain(error, model)
        raise InputError(f"{name}: {problem}") from None


def digest(paths: Mapping[str, Path]) -> str:
    total = hashlib.sha256()
    for name, path in paths.items():
        content = os.readlink(path) if path.is_symlink() else ""
        if not content and path.is_file():
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        total.update(repr((name, path.lstat().st_mode, content)).encode())
    return total.hexdigest()


def load(source: Path, name: str, mode: int | None = 0o755) -> Files:
    """A file or a folder, under a new name. A link to a file becomes that file, as its target may stay behind.

    The default mode lets any user run a script, although downloads lose the x. None keeps each file's own.
    """
    files: Files = {}
    for path in [source := source.resolve(), *walk(source)]:
        content = path.read_bytes() if path.is_file() else os.readlink(path) if path.is_symlink() else None
        files[str(name / path.relative_to(source))] = (
            mode or (path.stat() if path.exists() else path.lstat()).st_mode & 0o777,
            content,
        )
    return files


def pack(files: Files) -> bytes:
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, (mode, content) in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = mode
            if isinstance(content, bytes):
                entry.size = len(content)
            else:
                entry.type, entry.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
            tar.addfile(entry, io.BytesIO(content) if isinstance(content, bytes) else None)
    return archive.getvalue()


def unpack(archive: bytes) -> dict[str, bytes]:
    """The plain files of an archive; none if it was cut short."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            plain = [entry for entry in tar if entry.isreg() and not entry.issparse()]
            return {entry.name: file.read() for entry in plain if (file := tar.extractfile(entry))}
    except tarfile.TarError:
        return {}
