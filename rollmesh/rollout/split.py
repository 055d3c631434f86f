"""Which rows of a data set are trained on, and which are held out.

A row is known by its key: a hash of what `Env.row_ids` says of it, or else its number. Rows with one key stay on one
side. No row is evaluated whose key has been on the training side, in this run or in one that its weights come from.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from rollmesh.config import Task
from rollmesh.errors import InputError
from rollmesh.harness.registry import evaluation_size, same_rows
from rollmesh.store.splits import SplitRecord

NO_KEYS = np.empty(0, np.int64)


@lru_cache(maxsize=32)
def shuffled(size: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed % 2**32).permutation(size)  # unlike Generator, frozen across NumPy versions


def keys_of(ids: Iterable[str]) -> np.ndarray:
    """They are negative, so that none is a row's number."""
    digests = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in ids)
    return np.fromiter((-1 - (int.from_bytes(digest) >> 2) for digest in digests), np.int64)


def config_digest(task: Task) -> str:
    """A hash, since an environment's settings may hold secrets."""
    plain: Any = json.loads(json.dumps(task.config, default=str))  # keys of mixed types cannot be sorted
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def source_of(task: Task) -> str:
    return f"{task.env} {config_digest(task)}"


def count_held_out(size: int, share: float) -> int:
    return min(math.ceil(round(size * share, 6)), size if share == 1 else size - 1)


@dataclass(frozen=True)
class Lineage:
    """The splits of the run that the weights come from. A run that is `resuming` is that very run."""

    records: Mapping[str, SplitRecord] = field(default_factory=dict)
    resuming: bool = False


class Splits:
    """`sides` has each task's training rows and held-out rows, `records` is to be stored, and `notes` are warnings.

    `keys` has a key for each row of each data set. `trained` names the tasks that are trained on, loaded or not.
    """

    def __init__(
        self, tasks: Mapping[str, Task], keys: Mapping[str, np.ndarray], trained: Iterable[str], lineage: Lineage
    ) -> None:
        self._tasks, self._keys, self._trained, self._lineage = tasks, keys, list(trained), lineage
        self.notes: list[str] = []
        self.records = dict(lineage.records)
        self.sides: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._twins = {name: self._twins_of(name) for name in keys}
        for name in keys:
            self._split(name)
        for name in keys:
            self._leave_out_trained(name)

    def _twins_of(self, name: str) -> list[str]:
        """The training tasks that may read its rows. One that is trained on is its own twin."""
        task, size = self._tasks[name], len(self._keys[name])
        return [other for other in self._trained if same_rows(task, size, self._tasks[other])]

    def _split(self, name: str) -> None:
        task, keys = self._tasks[name], self._keys[name]
        order, earlier = shuffled(len(keys), 0), self._earlier(name)
        ranked = _distinct(keys[order])
        kept = earlier.held_out[np.isin(earlier.held_out, ranked)]
        used = np.isin(ranked, np.concatenate([earlier.trained, self._trained_keys(self._lineage.records, [])]))
        ranked = _distinct(np.concatenate([kept, ranked[~used], ranked[used]]))

        if (first_own := self._first_evaluation_row(name)) is not None:
            training, evaluation = order[order < first_own], order[order >= first_own]
            held_out = ranked[np.isin(ranked, keys[evaluation])]
        else:
            reserved, shown = self._counts(name, len(ranked), len(kept), earlier)
            training = order[~np.isin(keys[order], ranked[:reserved])]
            evaluation = order[np.isin(keys[order], ranked[:shown])]
            held_out = ranked[: max(reserved, shown)]
        self.sides[name] = training, _in_turns(evaluation, keys, ranked)
        trained = np.union1d(earlier.trained, keys[training] if name in self._trained else NO_KEYS)
        self.records[name] = SplitRecord(source_of(task), len(keys), trained, held_out)

    def _earlier(self, name: str) -> SplitRecord:
        """Numbers mean the same rows only in the same run, or under the same settings."""
        source, size = source_of(self._tasks[name]), len(self._keys[name])
        record = self._lineage.records.get(name, SplitRecord(source, size, NO_KEYS, NO_KEYS))
        if not (self._lineage.resuming or record.source == source):
            return replace(
                record, trained=record.trained[record.trained < 0], held_out=record.held_out[record.held_out < 0]
            )
        keys = self._keys[name]
        gained_ids = keys[0] < 0 and (np.concatenate([record.trained, record.held_out]) >= 0).any()
        if (keys[0] >= 0 or gained_ids) and size != record.size:
            change = f"task {name} had {record.size:,} rows and has {size:,}, and its environment "
            change += "had no row_ids" if gained_ids else "has no row_ids"
            if size < record.size and record.source == source and len(record.trained):
                raise InputError(
                    f"{change} to tell which are gone, so the run could evaluate rows that it trained on. Put them back"
                )
            self.notes.append(f"{change}. Rows keep their side by number, which is right only if none has moved")
        if gained_ids:
            return replace(record, trained=_as_keys(record.trained, keys), held_out=_as_keys(record.held_out, keys))
        return record

    def _first_evaluation_row(self, name: str) -> int | None:
        """Where the data comes split; unless its evaluation rows are only a copy of its training rows."""
        keys = self._keys[name]
        first = len(keys) - evaluation_size(self._tasks[name])
        if first < len(keys) and np.isin(keys[first:], keys[:first]).all():
            self.notes.append(f"every evaluation row of task {name} is a training row too, so its holdout splits them")
            return None
        return first if first < len(keys) else None

    def _counts(self, name: str, distinct: int, kept: int, earlier: SplitRecord) -> tuple[int, int]:
        """How many of the ranked keys are kept from training, and how many are evaluated."""
        twins, reserved = self._twins[name], count_held_out(distinct, self._tasks[name].holdout)
        other_numbers = self._keys[name][0] >= 0 and earlier.source != source_of(self._tasks[name])
        if self._lineage.resuming and twins and len(earlier.held_out) and not other_numbers:
            if kept != len(earlier.held_out):
                left = f"{kept:,} of the {len(earlier.held_out):,} rows that it held out are still there"
                self.notes.append(f"task {name}: {left}, and {'only those stay' if kept else 'others are'} held out")
            elif kept != reserved:
                self.notes.append(f"task {name} keeps the {kept:,} held-out rows that it has had so far")
            if kept:
                return kept, kept
        # Tasks that read the same rows must not evaluate on each other's training rows.
        return reserved, min((count_held_out(distinct, self._tasks[twin].holdout) for twin in twins), default=distinct)

    def _leave_out_trained(self, name: str) -> None:
        training, evaluation = self.sides[name]
        seen = np.isin(self._keys[name][evaluation], self._trained_keys(self.records, [name, *self._twins[name]]))
        if seen.any():
            share = f"{seen.sum():,} of {len(seen):,}"
            self.notes.append(f"task {name}: {share} evaluation rows are or were training rows, and are left out")
        self.sides[name] = training, evaluation[~seen]

    @staticmethod
    def _trained_keys(records: Mapping[str, SplitRecord], twins: list[str]) -> np.ndarray:
        """A hash stands for the same row in every task, and a number only among twins."""
        parts = (record.trained[(record.trained < 0) | (name in twins)] for name, record in records.items())
        return np.concatenate([NO_KEYS, *parts])


def _as_keys(stored: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """With each row number replaced by the key that this row has now."""
    stored = stored[stored < len(keys)]
    return _distinct(np.where(stored < 0, stored, keys[np.maximum(stored, 0)]))


def _distinct(keys: np.ndarray) -> np.ndarray:
    """In the order in which they first appear."""
    return keys[np.sort(np.unique(keys, return_index=True)[1])]


def _in_turns(rows: np.ndarray, keys: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    """The rows by the rank of their keys, with every second copy after all first ones, and so on."""
    sorter = np.argsort(ranked)
    ranks = sorter[np.searchsorted(ranked, keys[rows], sorter=sorter)]
    by_rank = np.argsort(ranks, kind="stable")
    copies = np.arange(len(rows)) - np.searchsorted(ranks[by_rank], ranks[by_rank])
    return rows[by_rank[np.argsort(copies, kind="stable")]]
