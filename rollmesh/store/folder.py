"""The run folder. Only the driver writes it, so a cluster needs no shared disk."""

import logging
import os
import re
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from rollmesh.config import Config, dump_config
from rollmesh.errors import InputError
from rollmesh.store.checkpoints import Checkpoint, Checkpoints
from rollmesh.store.episode_log import SET_ASIDE, BatchId, EpisodeLog, write_images
from rollmesh.store.episodes import GroupAdvantages, episode_records, fault_records, images_in
from rollmesh.store.files import (
    EPISODE_LOG,
    FORMAT,
    LOCK,
    MANIFEST,
    MARKER,
    append_line,
    held,
    read_lines,
    read_versioned,
    to_json,
    to_lines,
    write_atomically,
)
from rollmesh.store.full_disk import DiskPatience
from rollmesh.store.paths import unused
from rollmesh.store.s3.client import Bucket, is_url, shown, working_copy
from rollmesh.store.s3.download import WorkingCopy, fetch, fetch_file, refresh
from rollmesh.store.s3.upload import Mirror
from rollmesh.types import Group, Metrics
from rollmesh.utils import redaction, tracing
from rollmesh.utils.functions import without_digest
from rollmesh.utils.metric_keys import by_task

log = logging.getLogger(__name__)

TRACEBACK = "traceback.txt"
_RESULTS = ("config.yaml", "summary.json", "metrics.jsonl", "pass_rates.json", "episodes", "images", "traces", "logs")


class RunFolder:
    """`rows` mirrors metrics.jsonl. For a run in S3, `path` is its working copy and `name` its URL."""

    def __init__(self, path: Path, warn: Callable[[str], None] = log.warning) -> None:
        self.path, self.name, self.warn = path, shown(path), warn
        self._bucket = Bucket.behind(path)
        self._mirror: Mirror | None = None
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.episode_log, self._disk = EpisodeLog(path, warn), DiskPatience()
        self.rows: list[dict[str, Any]] = []

    def kind(self) -> str | None:
        """Either "train" or "eval"; None if the folder is missing or empty. Any other content is refused."""
        return self._marker().get("kind")

    def load_rows(self) -> None:
        self.rows = read_lines(self.path / "metrics.jsonl")

    @property
    def last_step(self) -> int:
        """The last that has a row."""
        return self.rows[-1]["step"] if self.rows else 0

    def is_evaluated(self, step: int) -> bool:
        row = next((row for row in reversed(self.rows) if row["step"] <= step), None)
        return bool(row and row["step"] == step and any(key.startswith("eval/") for key in row))

    def best_step(self, among: Sequence[int]) -> int | None:
        """The step with the highest mean evaluation success, then reward. Of equals, the first.

        Here a dropped episode counts as no success, and as the lowest mean reward of any evaluation. Else one lucky
        survivor of an outage would displace the real best.
        """
        rewards = (reward for row in self.rows for reward in by_task(row, "eval", "reward_mean").values())
        lowest = min(rewards, default=0)

        def score(row: dict[str, Any]) -> list[float]:
            tasks = by_task(row, "eval", "success_rate")
            played = sum(by_task(row, "eval", "episodes").values())
            lost = sum(by_task(row, "eval", "dropped").values())
            if not tasks:
                return []
            success = statistics.fmean(tasks.values())
            reward = statistics.fmean(row.get(f"eval/{task}/reward_mean", 0) for task in tasks)
            scored = played / (played + lost) if lost else 1
            return [scored * success, scored * reward + (1 - scored) * lowest]

        rows = [row for row in self.rows if row["step"] in among and score(row)]
        return max(rows, key=score)["step"] if rows else None

    @contextmanager
    def claimed(self, kind: str, config: Config) -> Iterator[None]:
        """Hold the folder for one command, making it if need be."""
        self.check(kind, config)
        with held(self.path, self.name), ExitStack() as leaving:
            leaving.callback(self._drop_mirror)
            if self._bucket:
                copy = WorkingCopy(self.path, self._bucket, self.warn)
                self._mirror = self.checkpoints.mirror = Mirror(copy, config.faults.patience, self.warn)
            with self._mirror.held() if self._mirror else nullcontext():
                self.check(kind, config)
                marker = {"format": FORMAT, "kind": kind, "identity": _identity(config)}
                write_atomically(self.path / MARKER, to_json(marker, indent=2))
                if kind == "eval" and (self.path / "summary.json").exists():
                    self._keep_earlier_results()
                for name in ("episodes", "traces", "logs", *(["checkpoints"] if kind == "train" else [])):
                    (self.path / name).mkdir(exist_ok=True)
                self._flush()
                self._disk = self.checkpoints.disk = DiskPatience(config.faults.patience, self.warn)
                self.episode_log = EpisodeLog(self.path, self.warn, self._mirror, self._disk)
                try:
                    yield
                finally:
                    self.episode_log.close()
                    self.episode_log = EpisodeLog(self.path, self.warn)

    def _drop_mirror(self) -> None:
        self._mirror = self.checkpoints.mirror = None

    def rewind(self, step: int, kept: int | None = None) -> None:
        """To go on from the checkpoint of this step. Results after step `kept` go, since they will be made again."""
        kept = (step or -1) if kept is None else kept
        self.checkpoints.tidy(step)
        for name in () if self._bucket else ("episodes", "images"):  # in a working copy, a reader may be fetching them
            for path in (self.path / name).glob(".*.partial"):
                path.unlink()
        self.load_rows()
        self.rows = [row for row in self.rows if row["step"] <= kept]
        last_recorded = self.last_step if self.rows or step else -1
        write_atomically(self.path / "metrics.jsonl", to_lines(self.rows))
        remote = self._bucket.files("episodes") if self._bucket else {}
        logged = set(self.episode_log.batches())
        for path in {*(self.path / "episodes").iterdir(), *(self.path / name for name in remote)}:
            match = re.fullmatch(r"(?:faults-)?(train|eval)-(\d+)\.jsonl", path.name)
            if match and int(match[2]) > max(last_recorded, step or -1):
                if BatchId(match[1], int(match[2])) not in logged:
                    fetch_file(path)
                    (self.path / SET_ASIDE).mkdir(exist_ok=True)
                    path.rename(unused(self.path / SET_ASIDE, f"episodes-{{}}-{path.name}"))
                path.unlink(missing_ok=True)
                if self._mirror:
                    self._mirror.remove(path)
        self._flush()  # before anything takes those names again

    def write_config(self, config: Config) -> None:
        """A config that this one replaces is kept beside it."""
        path, text = self.path / "config.yaml", dump_config(config)
        if path.exists() and (old := path.read_text(encoding="utf-8")) != text:
            write_atomically(unused(self.path, "config.earlier-{}.yaml"), old)
        write_atomically(path, text)

    def record(self, step: int, metrics: Metrics) -> None:
        """Add metrics to the row of this step, which is the last row or a new one."""
        if self._mirror:
            self._mirror.check()
        if self.rows and self.rows[-1]["step"] == step:
            self.rows[-1].update(metrics)
            self._write(self.path / "metrics.jsonl", to_lines(self.rows))
        else:
            row = {"step": step, **metrics}
            self._disk.write(lambda: append_line(self.path / "metrics.jsonl", row))
            self.rows.append(row)

    def write_episodes(self, side: str, step: int, groups: Sequence[Group], advantages: GroupAdvantages | None) -> None:
        self._disk.write(lambda: write_images(self.path, images_in(groups)))
        records, batch = episode_records(step, groups, advantages), BatchId(side, step)
        self._write(self.path / "episodes" / f"{batch}.jsonl", _without_secrets(records))
        if faults := _without_secrets(fault_records(step, groups)):
            self._write(self.path / "episodes" / f"faults-{batch}.jsonl", faults)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write(self.path / "summary.json", to_json({"format": FORMAT, **summary}, indent=2))

    def write_traceback(self, error: BaseException) -> None:
        text = redaction.redact("".join(traceback.format_exception(error)))
        write_atomically(self.path / TRACEBACK, text.encode(errors="backslashreplace"))

    def remove_traceback(self) -> None:
        """That of an earlier command, which no longer tells how the run stands."""
        if (path := self.path / TRACEBACK).exists():
            path.unlink()
            if self._mirror:
                self._mirror.remove(path)

    @contextmanager
    def span(self, name: str, step: int, metrics: Metrics | None = None) -> Iterator[None]:
        """Record how long something took, also in `metrics`; and with it, what the other processes have reported."""
        began, started = time.time(), time.monotonic()
        try:
            yield
        finally:
            seconds = time.monotonic() - started
            if metrics is not None:
                metrics[f"time/{name}"] = seconds
            self._trace("driver", [_event(name, began, seconds, {"step": step}) | {"pid": os.getpid(), "tid": 0}])
            self._trace("parts", [_event(*event[1:]) | {"process": event[0]} for event in tracing.drain()])

    def _trace(self, name: str, events: Sequence[dict[str, Any]]) -> None:
        if events:  # on a full disk, the error to report is that of something which matters more
            with suppress(OSError), (self.path / "traces" / f"{name}.jsonl").open("a") as file:
                file.write(_without_secrets(events))

    def _write(self, path: Path, content: str) -> None:
        self._disk.write(lambda: write_atomically(path, content))

    def _flush(self) -> None:
        if self._mirror:
            self._mirror.flush()

    def _keep_earlier_results(self) -> None:
        earlier = unused(self.path / "earlier", "{}")
        earlier.mkdir(parents=True)
        fetch(self.path / "episodes")
        fetch(self.path / "images")
        for name in (*_RESULTS, TRACEBACK, EPISODE_LOG, SET_ASIDE):
            if (self.path / name).exists():
                (self.path / name).rename(earlier / name)
        if self._mirror:
            for path in filter(Path.is_file, earlier.rglob("*")):
                self._mirror.remove(self.path / path.relative_to(earlier))

    def _names(self) -> set[str]:
        if self._bucket:
            return refresh(self.path, self.warn)
        try:
            return {path.name for path in self.path.iterdir()} - {LOCK, f".{MARKER}.partial"}
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise InputError(f"run.dir: cannot use {self.path}: {error.strerror}") from None

    def _marker(self) -> dict[str, Any]:
        names = self._names()
        try:
            if names and MARKER not in names:
                raise ValueError("no marker")
            marker = read_versioned(self.path / MARKER) if names else {}
            if names and marker.get("kind") not in ("train", "eval"):
                raise ValueError("no kind")
        except (OSError, ValueError):
            raise InputError(
                f"run.dir: {self.name} is not empty (it holds {min(names)}), and is no rollmesh run; choose another"
            ) from None
        return marker

    def check(self, kind: str, config: Config) -> None:
        """Refuse a folder that holds something other than this run."""
        marker = self._marker()
        if marker and marker["kind"] != kind:
            holding = "an evaluation" if marker["kind"] == "eval" else "a training run"
            raise InputError(f"run.dir: {self.name} holds {holding}; choose another")
        # A start that failed before its first result does not bind the folder to its config.
        if kind == "train" and marker and (self.checkpoints.steps() or read_lines(self.path / "metrics.jsonl")):
            for key, value in _identity(config).items():
                if marker["identity"].get(key, value) != value:
                    raise InputError(
                        f"run.dir: {self.name} holds another run: its {key} is {marker['identity'][key]}, not {value}. "
                        f"Choose another run.dir, or go on with that run: --config {self.path / 'config.yaml'}"
                    )
            if self._finished() and not self.checkpoints.steps():
                raise InputError(
                    f"run.dir: {self.name} holds a finished run whose checkpoints are gone, and starting again would "
                    "replace its results; choose another"
                )

    def _finished(self) -> bool:
        try:
            return read_versioned(self.path / "summary.json").get("status") == "finished"
        except (OSError, ValueError):
            return False


def _without_secrets(records: Iterable[dict[str, Any]]) -> str:
    """A task may be named like its password, and readers find episodes by that name."""
    secrets = redaction.certain()

    def line(record: dict[str, Any]) -> str:
        text = to_json(record)
        if not redaction.in_json(secrets, text):
            return text
        named = {key: record[key] for key in record.keys() & {"task", "stop"}}
        return to_json(redaction.without(secrets, record) | named)

    return "".join(map(line, records))


def _event(name: str, start: float, seconds: float, details: dict[str, Any]) -> dict[str, Any]:
    """In Chrome's trace format."""
    return {"name": name, "ph": "X", "ts": round(start * 1e6), "dur": round(seconds * 1e6), "args": details}


def _identity(config: Config) -> dict[str, Any]:
    """What must stay the same for a run to be the same run."""
    critic = "a head" if config.critic.kind == "head" else config.critic.path or "a separate model"
    return {
        "model": "none (a dry run)" if config.dry_run else config.model.path,
        "adapter": config.model.adapter.describe() if config.model.adapter else "none",
        "algorithm": without_digest(config.algorithm.name),
        "critic": critic if config.algorithm.has_critic else "none",
        "seed": config.run.seed,
        "list of tasks": sorted(
            f"{entry.task} ({without_digest(config.tasks[entry.task].env)})" for entry in config.data.train
        ),
        "run.init_from": config.run.init_from,
    }


def find_checkpoint(path: Path, warn: Callable[[str], None], which: str = "last") -> Checkpoint:
    """The checkpoint at `path`; or, where that is a run folder, its "last", its "best" or that of a step."""
    path = working_copy(str(path)) if is_url(str(path)) else path
    names = _refreshed(path, warn) if Bucket.behind(path) else {MANIFEST, MARKER}
    if MANIFEST in names and (path / MANIFEST).exists():
        return Checkpoint.open(path, "model")
    if not (MARKER in names and (path / MARKER).exists()):
        raise InputError(f"{shown(path)} is neither a checkpoint nor a run folder")
    folder = RunFolder(path)
    steps = folder.checkpoints.steps()
    if not steps:
        raise InputError(f"the run in {folder.name} has no checkpoint")
    if which == "last" and (latest := folder.checkpoints.latest(warn, "model")):
        return latest
    folder.load_rows()
    step = folder.best_step(steps) if which == "best" else int(which) if which.isdecimal() else None
    if step is None or step not in steps:
        raise InputError(
            f"the run in {folder.name} has no checkpoint {which!r}; it has steps {', '.join(map(str, steps))}"
        )
    return Checkpoint.open(folder.checkpoints.path(step), "model")


def _refreshed(path: Path, warn: Callable[[str], None]) -> set[str]:
    """A run's checkpoint belongs to the run's working copy, and gets none of its own."""
    run = path.parent.parent
    if path.parent.name == "checkpoints" and Bucket.behind(run) and MARKER in refresh(run, warn):
        return {MANIFEST}
    return refresh(path, warn)
