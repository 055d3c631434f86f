"""Reads the splits of the run that some weights come from. Where it stored none, its episodes tell them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollmesh.config import Task, load_config
from rollmesh.harness.registry import row_ids
from rollmesh.rollout.split import Lineage, count_held_out, shuffled, source_of
from rollmesh.store.files import read_lines
from rollmesh.store.s3.download import fetch
from rollmesh.store.splits import SplitRecord, read_splits


@dataclass(frozen=True)
class Origin:
    """A run folder, and whether it is the one that goes on."""

    folder: Path
    resuming: bool = False


def read_lineage(origin: Origin | None, tasks: Mapping[str, Task], keys: Mapping[str, np.ndarray]) -> Lineage:
    if not (origin and keys):
        return Lineage()
    records = read_splits(origin.folder)
    return Lineage(_recovered(origin, tasks, keys) if records is None else records, origin.resuming)


def _recovered(origin: Origin, tasks: Mapping[str, Task], keys: Mapping[str, np.ndarray]) -> dict[str, SplitRecord]:
    """With unchanged data this is that release's split, which depended on the number of rows alone."""
    fetch(origin.folder / "episodes")
    stored = load_config([str(origin.folder / "config.yaml")]).tasks
    played = {side: dict.fromkeys(_played(origin.folder, side)) for side in ("train", "eval")}
    records = {}
    for name in keys.keys() & stored.keys():
        size, ids = len(keys[name]), list(row_ids(name, tasks[name]) or ())
        by_number = origin.resuming or source_of(stored[name]) == source_of(tasks[name])
        sides = [[episode for episode in played[side] if episode[0] == name] for side in ("train", "eval")]
        rows = [list(_rows_played(side, ids)) for side in sides]
        if by_number and not any(rows):  # it has no ids, or none that its observations show
            rows = [[item for _, item, _ in side if item < size] for side in sides]
        trained, evaluated = (keys[name][np.array(side, int)] for side in rows)
        unplayed = keys[name][shuffled(size, 0)[: count_held_out(size, stored[name].holdout)]]
        held_out = np.array(list(dict.fromkeys([*evaluated, *(unplayed if by_number else ())])), np.int64)
        held_out = held_out[~np.isin(held_out, trained)]
        records[name] = SplitRecord(source_of(stored[name]), size, np.unique(trained), held_out)
    return records


Played = tuple[str, int, str]
"""A task, the number that a row had then, and the first observation."""


def _played(folder: Path, side: str) -> Iterator[Played]:
    for path in sorted((folder / "episodes").glob(f"{side}-*.jsonl")):
        for episode in read_lines(path, skip_damaged=True):
            yield episode["task"], episode["item"], episode["observation"]


def _rows_played(played: Sequence[Played], ids: Sequence[str]) -> Iterator[int]:
    """A row that has moved is found by its id in the observation; the longest, where one id is part of another."""
    for _, item, observation in played:
        if item < len(ids) and ids[item] in observation:
            yield item
        elif found := [text for text in ids if text in observation]:
            yield ids.index(max(found, key=len))
