"""All that a training run checks before it starts. `train`, `doctor` and `sweep` share it, so they refuse the same."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollmesh.config import Config, dump_config, load_config
from rollmesh.driver.checkpoint_choice import choose_checkpoint, origin_of
from rollmesh.driver.lineage import Origin
from rollmesh.driver.preflight import Findings, run_preflight
from rollmesh.errors import InputError
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.folder import RunFolder
from rollmesh.utils.console import Console
from rollmesh.utils.parsing import parse_yaml


def check_training(config: Config, folder: RunFolder, console: Console) -> tuple[Findings, Checkpoint | None]:
    """Also returns the checkpoint of `run.init_from`, which a run no longer needs once it has one of its own."""
    resuming = bool(folder.checkpoints.steps())
    start_from = None if resuming else choose_checkpoint(config, None, "last", console)
    origin = Origin(folder.path, resuming=True) if resuming else origin_of(start_from)
    return run_preflight(config, True, console, origin), start_from


def changed_settings(stored: Path, config: Config) -> list[str]:
    """A line for each key that differs from the stored config, as both are written out: without their secrets."""
    try:
        old = dict(_leaves(parse_yaml(dump_config(load_config([str(stored)])))))
    except InputError as error:
        return [f"(unknown, since the stored config cannot be read: {error})"]
    new = dict(_leaves(parse_yaml(dump_config(config))))
    changed = [key for key in old | new if old.get(key, ...) != new.get(key, ...) and key != "run.dir"]
    return [f"{key}: {_spelled(old, key)} -> {_spelled(new, key)}" for key in changed]


def _spelled(settings: dict[str, Any], key: str) -> str:
    return json.dumps(settings[key], ensure_ascii=False, default=str)[:200] if key in settings else "not set"


def _leaves(value: Any, *path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, *path, str(key))
    else:
        yield ".".join(path), value
