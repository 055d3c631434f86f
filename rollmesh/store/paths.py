"""Where the paths in a config point."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollmesh.config import Config, load_config
from rollmesh.store.files import MARKER, read_versioned
from rollmesh.store.s3.client import Bucket, is_url, shown, working_copy
from rollmesh.store.s3.download import refresh


def durable(path: str) -> Path:
    """An absolute path; for an s3:// folder, that of its working copy.

    A relative one starts from the current folder, unless Ray will delete that.
    """
    if is_url(path):
        return working_copy(path)
    base = Path.home() / "rollmesh" if _in_ray_copy() else Path.cwd()
    return Path(os.path.normpath(base / os.path.expanduser(path)))


def run_dir(config: Config) -> Path:
    tasks = "+".join(re.sub(r"[^\w.-]", "_", entry.task) for entry in config.data.train or config.data.eval)
    if config.algorithm.name == "sft":
        tasks = f"{tasks}-sft" if config.eval.every else "sft"
    return durable(config.run.dir or f"runs/{tasks[:100]}-seed{config.run.seed}{'-dry' if config.dry_run else ''}")


def stored_config(files: Sequence[str], overrides: Sequence[str]) -> Path | None:
    """The config.yaml of the training run that these arguments point at, if there is one."""
    # A named folder is read first, since the other arguments may only make sense on top of its config.
    named = [text for text in overrides if text.startswith("run.dir=") and "${" not in text]
    folder = run_dir(load_config((), named, training=False) if named else load_config(files, overrides, training=False))
    path = folder / "config.yaml"
    if Bucket.behind(folder):  # a bucket has no empty checkpoints folder to tell a training run by
        return path if MARKER in refresh(folder) and path.exists() and _is_training(folder) else None
    return path if path.exists() and (folder / "checkpoints").is_dir() else None


def with_absolute_paths(config: Config, directory: Path) -> Config:
    """The config as it is stored, which means the same from any folder."""
    model, start, teacher = config.model, config.run.init_from, config.teacher.path
    template = model.chat_template and _absolute(model.chat_template)
    changes: dict[str, dict[str, Any]] = {
        "run": {"dir": shown(directory), "init_from": start and shown(durable(start))},
        "model": {"path": _absolute(model.path), "chat_template": template},
        "teacher": {"path": teacher and _absolute(teacher)},
        "data": {"demos": list(map(_absolute, config.demos)) or None},
    }
    return config.model_copy(update={name: getattr(config, name).model_copy(update=changes[name]) for name in changes})


def unused(folder: Path, pattern: str) -> Path:
    """The first of `pattern.format(1)`, `pattern.format(2)`, ... that neither the folder nor its bucket holds."""
    remote = {name.partition("/")[0] for name in bucket.files()} if (bucket := Bucket.behind(folder)) else set()
    paths = (folder / pattern.format(number) for number in itertools.count(1))
    return next(path for path in paths if not (path.exists() or path.name in remote))


def _absolute(name: str) -> str:
    """A name on the hub stays. So does a path in Ray's copy, which is renamed whenever a file changes."""
    name = os.path.expanduser(name)
    return os.path.abspath(name) if os.path.exists(name) and not _in_ray_copy() else name


def _is_training(folder: Path) -> bool:
    try:
        return read_versioned(folder / MARKER).get("kind") == "train"
    except (OSError, ValueError):
        return False


def _in_ray_copy() -> bool:
    """Whether this is a job that was submitted with --working-dir."""
    return "/runtime_resources/working_dir_files/" in Path.cwd().as_posix()
