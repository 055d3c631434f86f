"""Which weights `--checkpoint` means: "last", "best", a step, "base" for the model as it is, or a path."""

import os
from pathlib import Path

from rollmesh.config import Config
from rollmesh.driver.lineage import Origin
from rollmesh.driver.preflight import check_fits
from rollmesh.errors import InputError
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.files import MARKER
from rollmesh.store.folder import RunFolder, find_checkpoint
from rollmesh.store.paths import durable
from rollmesh.store.s3.client import is_url
from rollmesh.utils.console import Console

BASE = "base"


def as_path(which: str) -> Path | None:
    if which in ("last", "best", BASE) or which.isdecimal():
        return None
    path = durable(which)
    if is_url(which) or os.path.exists(path):
        return path
    if not os.path.exists(which):
        raise InputError(f"--checkpoint {which} is none of last, best, base, a step or a checkpoint's folder")
    return Path(which).absolute()  # in a job's working folder


def run_of(path: Path) -> Path | None:
    """The run folder that is at this path, or has its checkpoint there."""
    places = [path, path.parent.parent] if path.parent.name == "checkpoints" else [path]
    return next((place for place in places if (place / MARKER).exists() and (place / "config.yaml").exists()), None)


def origin_of(checkpoint: Checkpoint | None) -> Origin | None:
    """None for a checkpoint that has been copied out of its run."""
    folder = checkpoint and run_of(checkpoint.path)
    return Origin(folder) if folder else None


def choose_checkpoint(config: Config, run: Path | None, which: str, console: Console) -> Checkpoint | None:
    """A word picks among the checkpoints of `run`; failing that, of `run.init_from`. None is the model as it is."""
    path = as_path(which)
    if which == BASE or config.dry_run:
        return None
    if run and config.run.init_from and not RunFolder(run).checkpoints.steps():
        run = None
    source = path or run or (Path(config.run.init_from) if config.run.init_from else None)
    if source is None:
        if which != "last":
            raise InputError(f"--checkpoint {which}: run.dir holds no training run with a checkpoint")
        return None
    checkpoint = find_checkpoint(source, console.warn, "last" if path else which)
    check_fits(checkpoint, config)
    return checkpoint
