"""One run folder, read as it stands at the moment. Nothing is read until a page asks for it."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import yaml

from rollmesh.store.folder import TRACEBACK
from rollmesh.utils.metric_keys import SPENT_FROM, spent, split_component
from rollmesh.utils.parsing import parse_yaml
from rollmesh.viewer.files import Digest, Folder
from rollmesh.viewer.records import Head, Marker, StoredEpisode, StoredFault, StoredTrial, Summary, parse, parse_head

_BATCH = re.compile(r"(faults-)?(train|eval)-([0-9]{6,18})\.jsonl")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Batch(NamedTuple):
    """The episodes of one step's training, or of the evaluation after it. Batches sort in the order of play."""

    step: int
    evaluation: bool

    @property
    def side(self) -> str:
        return "eval" if self.evaluation else "train"

    @property
    def file(self) -> str:
        return f"{self.side}-{self.step:06d}.jsonl"


class Entry(NamedTuple):
    """An episode's place in its file."""

    line: int
    offset: int
    length: int
    head: Head


class Curve(NamedTuple):
    steps: list[int]
    values: list[float]


@dataclass(frozen=True)
class RunView:
    """`trial` is its record in the sweep named `sweep`. `remote_files` are episode files that a bucket holds."""

    name: str
    folder: Folder
    marker: Marker
    sweep: str | None = None
    trial: StoredTrial | None = None
    remote_files: frozenset[str] = field(default=frozenset())

    @cached_property
    def summary(self) -> Summary:
        return parse(Summary, self.folder.read("summary.json")) or Summary()

    @property
    def status(self) -> str:
        """A trial that its sweep ended early would otherwise look as if someone had interrupted it."""
        return self.trial.status if self.trial and self.trial.status == "stopped early" else self.summary.status

    @property
    def point(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.trial.point.items()) if self.trial else ""

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """The config, by dotted keys. It is not validated, so that a run of another version shows too."""
        return _settings(self.folder, "config.yaml")

    @property
    def dry(self) -> bool:
        return self.settings.get("engine.name") == "scripted"

    @property
    def tasks(self) -> list[str]:
        return [match[1] for key in self.settings if (match := re.fullmatch(r"tasks\.([^.]+)\.env", key))]

    @cached_property
    def curves(self) -> Mapping[str, Curve]:
        return _curves(self.folder, "metrics.jsonl")

    @property
    def task_curves(self) -> dict[str, dict[str, Any]]:
        """For each curve that is one task's: that `task`, and whether it is a `component`."""
        found = {}
        for key in self.curves:
            component = split_component(key, self.curves)
            side, slash, task = (component[0] if component else key.rpartition("/")[0]).partition("/")
            if slash and side in ("train", "eval"):
                found[key] = {"task": task, "component": component is not None}
        return found

    @property
    def spent(self) -> dict[str, dict[int, float]]:
        """For each axis that curves may have beside the step: what training had cost after each step."""
        steps = sorted(set().union(*(curve.steps for curve in self.curves.values())))
        columns = {key: dict(zip(*self.curves[key], strict=True)) for key in SPENT_FROM if key in self.curves}
        costs = [spent({key: column.get(step) for key, column in columns.items()}) for step in steps]
        return {name: dict(zip(steps, accumulate(cost[name] for cost in costs), strict=True)) for name in spent({})}

    def latest(self, key: str) -> float | None:
        return curve.values[-1] if (curve := self.curves.get(key)) else None

    @cached_property
    def written(self) -> float:
        """When it last made progress, in epoch seconds."""
        names = "run.json", "summary.json", "metrics.jsonl", "episodes", TRACEBACK
        versions = [self.folder.version(name) for name in names]
        return max((version.mtime_ns for version in versions if version), default=0) / 1e9

    @property
    def batches(self) -> list[Batch]:
        return self._files[0]

    @property
    def faulty_batches(self) -> list[Batch]:
        return self._files[1]

    @cached_property
    def store(self) -> Folder:
        return self.folder / "episodes"

    def entries(self, batch: Batch) -> list[Entry]:
        return _entries(self.store, batch.file)

    def episodes(self, batch: Batch, entries: Iterable[Entry]) -> Iterator[tuple[int, StoredEpisode]]:
        """Each with its line's number. Damaged ones are left out."""
        with suppress(OSError), self.store.open(batch.file) as file:
            for entry in entries:
                file.seek(entry.offset)
                if episode := parse(StoredEpisode, file.read(entry.length)):
                    yield entry.line, episode

    def faults(self, batch: Batch) -> list[StoredFault]:
        return _faults(self.store, f"faults-{batch.file}") if batch in self._faulty else []

    def attempts(self, batch: Batch, entries: Iterable[Entry]) -> list[tuple[int | None, StoredEpisode | StoredFault]]:
        """Those episodes, and the batch's faulty attempts, which have no line."""
        return [*self.episodes(batch, entries), *((None, fault) for fault in self.faults(batch))]

    @cached_property
    def _faulty(self) -> set[Batch]:
        return set(self.faulty_batches)

    @cached_property
    def _files(self) -> tuple[list[Batch], list[Batch]]:
        scored: list[Batch] = []
        faulty: list[Batch] = []
        for match in filter(None, map(_BATCH.fullmatch, self.remote_files.union(self.store.listing()[0]))):
            (faulty if match[1] else scored).append(Batch(int(match[3]), match[2] == "eval"))
        return sorted(scored), sorted(faulty)


@Digest(20_000)
def _entries(lines: Iterator[bytes]) -> list[Entry]:
    entries, offset = [], 0
    for number, line in enumerate(lines, 1):
        if head := parse_head(line):
            entries.append(Entry(number, offset, len(line), head))
        offset += len(line)
    return entries


@Digest(5_000)
def _faults(lines: Iterator[bytes]) -> list[StoredFault]:
    return [fault for line in lines if (fault := parse(StoredFault, line))]


@Digest(500)
def _curves(lines: Iterator[bytes]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for row in filter(None, (parse(dict, line) for line in lines)):
        if type(step := row.pop("step", None)) is int:
            for key, value in row.items():
                if type(value) is int or (type(value) is float and math.isfinite(value)):
                    curve = curves.get(key) or curves.setdefault(key, Curve([], []))
                    curve.steps.append(step)
                    curve.values.append(value)
    return curves


@Digest(500)
def _settings(lines: Iterator[bytes]) -> dict[str, Any]:
    try:
        config = parse_yaml(b"".join(lines), _LOADER)
        return dict(_leaves(json.loads(json.dumps(config, default=str)))) if isinstance(config, dict) else {}
    except (yaml.YAMLError, ValueError, TypeError):
        return {}


def _leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
