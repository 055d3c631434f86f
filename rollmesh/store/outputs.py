"""New files and folders that a command makes for the user, on disk or in S3."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollmesh.errors import InputError
from rollmesh.store.s3.client import Bucket, cache_dir, shown


def check_new(path: Path, option: str, folder: bool) -> None:
    """An empty folder may stand in for a new one."""
    if bucket := Bucket.behind(path):
        if not (folder or Bucket.behind(path.parent)):
            raise InputError(f"{option}: {bucket.url} is a bucket; name a file in it")
        taken = bool(bucket.top_names())  # which also refuses an object of that name
    else:
        taken = path.exists() and not (folder and path.is_dir() and not any(path.iterdir()))
    if taken:
        raise InputError(f"{shown(path)} already exists; give another {option}")


@contextmanager
def scratch(target: Path | None) -> Iterator[Path]:
    """A free name under which to make `target`, cleared afterwards. /tmp is often too small for a model."""
    parent = target.parent if target and not Bucket.behind(target) else cache_dir()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=".export-", dir=parent)
    except OSError as error:
        raise InputError(f"cannot write to {parent}: {error.strerror}") from None
    with folder:
        yield Path(folder.name) / "new"


def deliver(made: Path, target: Path) -> Path:
    """Put a finished file or folder in its place, and return where it now is on this disk."""
    bucket, parent = Bucket.behind(target), Bucket.behind(target.parent)
    if not bucket:
        return made.replace(target)
    if parent and made.is_file():
        parent.upload(target.name, made)
    else:  # without its config, what a kill leaves of a model does not load
        for path in sorted(filter(Path.is_file, made.rglob("*")), key=lambda path: path.name.endswith("config.json")):
            bucket.upload(path.relative_to(made).as_posix(), path)
    return made
