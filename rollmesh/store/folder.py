"""The run folder. Only the driver writes it, so a cluster needs no shared disk."""

import fcntl
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollmesh.config import Config, dump_config
from rollmesh.errors import InputError
from rollmesh.store.checkpoints import MANIFEST, Checkpoint, Checkpoints
from rollmesh.store.episodes import GroupAdvantages, episode_records, images_in
from rollmesh.store.files import FORMAT, append_line, read_lines, read_versioned, to_json, to_lines, write_atomically
from rollmesh.types import Group, Metrics

MARKER = "run.json"
_LOCK = ".lock"
_RESULTS = ("config.yaml", "summary.json", "metrics.jsonl", "episodes", "images", "traces", "logs")


class RunFolder:
    """`rows` mirrors metrics.jsonl."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.rows: list[dict[str, Any]] = []

    def kind(self) -> str | None:
        """Either "train" or "eval"; None if the folder is missing or empty. Any other content is refused."""
        return self._marker().get("kind")

    def load_rows(self) -> None:
        self.rows = read_lines(self.path / "metrics.jsonl")

    def best_step(self, among: Sequence[int]) -> int | None:
        """The step with the highest mean evaluation success, then reward. Of equals, the first.

        Here a dropped episode counts as no success, or one lucky survivor of an outage would displace the real best.
        """

        def score(row: dict[str, Any]) -> list[float]:
            tasks = [key.removesuffix("/success_rate") for key in row if re.fullmatch("eval/.+/success_rate", key)]
            played = sum(value for key, value in row.items() if re.fullmatch("eval/.+/episodes", key))
            lost = sum(value for key, value in row.items() if re.fullmatch("eval/.+/dropped", key))
            means = [statistics.fmean(row.get(f"{task}/{name}", 0) for task in tasks) for name in _SCORES if tasks]
            return [means[0] * played / (played + lost), means[1]] if means and lost else means

        rows = [row for row in self.rows if row["step"] in among and score(row)]
        return max(rows, key=score)["step"] if rows else None

    @contextmanager
    def claimed(self, kind: str, config: Config) -> Iterator[None]:
        """Hold the folder for one command, making it if need be."""
        self.check(kind, config)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            fd = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"run.dir: another command is running in {self.path}") from None
            self.check(kind, config)
            marker = {"format": FORMAT, "kind": kind, "identity": _identity(config)}
            write_atomically(self.path / MARKER, to_json(marker, indent=2))
            if kind == "eval" and (self.path / "summary.json").exists():
                earlier = unused(self.path / "earlier", "{}")
                earlier.mkdir(parents=True)
                for name in _RESULTS:
                    if (self.path / name).exists():
                        (self.path / name).rename(earlier / name)
            for name in ("episodes", "traces", "logs", *(["checkpoints"] if kind == "train" else [])):
                (self.path / name).mkdir(exist_ok=True)
            yield
        finally:
            os.close(fd)

    def rewind(self, step: int) -> None:
        """Forget what was done after the checkpoint of this step, since it will be done again."""
        self.checkpoints.tidy(step)
        self.load_rows()
        self.rows = [row for row in self.rows if 0 < step >= row["step"]]
        write_atomically(self.path / "metrics.jsonl", to_lines(self.rows))
        for path in (self.path / "episodes").iterdir():
            match = re.fullmatch(r"(?:train|eval)-(\d+)\.jsonl", path.name)
            if match and not 0 < step >= int(match[1]):
                path.unlink()

    def write_config(self, config: Config) -> None:
        """A config that this one replaces is kept beside it."""
        path, text = self.path / "config.yaml", dump_config(config)
        if path.exists() and (old := path.read_text(encoding="utf-8")) != text:
            write_atomically(unused(self.path, "config.earlier-{}.yaml"), old)
        write_atomically(path, text)

    def record(self, step: int, metrics: Metrics) -> None:
        """Add metrics to the row of this step, which is the last row or a new one."""
        if self.rows and self.rows[-1]["step"] == step:
            self.rows[-1].update(metrics)
            write_atomically(self.path / "metrics.jsonl", to_lines(self.rows))
        else:
            row = {"step": step, **metrics}
            append_line(self.path / "metrics.jsonl", row)
            self.rows.append(row)

    def write_episodes(self, side: str, step: int, groups: Sequence[Group], advantages: GroupAdvantages | None) -> None:
        for image in images_in(groups):
            if not (path := self.path / "images" / f"{image.digest}.png").exists():
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, image.png)
        records = episode_records(step, groups, advantages)
        write_atomically(self.path / "episodes" / f"{side}-{step:06d}.jsonl", to_lines(records))

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.path / "summary.json", to_json({"format": FORMAT, **summary}, indent=2))

    @contextmanager
    def span(self, name: str, step: int) -> Iterator[None]:
        """Record how long something took, as an event in Chrome's trace format."""
        started = time.time_ns() // 1000
        yield
        event = {"name": name, "ph": "X", "ts": started, "dur": time.time_ns() // 1000 - started}
        with (self.path / "traces" / "driver.jsonl").open("a") as file:
            file.write(to_json({**event, "pid": os.getpid(), "tid": 0, "args": {"step": step}}))

    def _marker(self) -> dict[str, Any]:
        try:
            names = {path.name for path in self.path.iterdir()} - {_LOCK, f".{MARKER}.partial"}
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise InputError(f"run.dir: cannot use {self.path}: {error.strerror}") from None
        try:
            marker = read_versioned(self.path / MARKER) if names else {}
            if names and marker.get("kind") not in ("train", "eval"):
                raise ValueError("no kind")
        except (OSError, ValueError):
            raise InputError(
                f"run.dir: {self.path} is not empty (it holds {min(names)}), and is no rollmesh run; choose another"
            ) from None
        return marker

    def check(self, kind: str, config: Config) -> None:
        """Refuse a folder that holds something other than this run."""
        marker = self._marker()
        if marker and marker["kind"] != kind:
            holding = "an evaluation" if marker["kind"] == "eval" else "a training run"
            raise InputError(f"run.dir: {self.path} holds {holding}; choose another")
        # A start that failed before its first result does not bind the folder to its config.
        if kind == "train" and marker and (self.checkpoints.steps() or read_lines(self.path / "metrics.jsonl")):
            for key, value in _identity(config).items():
                if marker["identity"].get(key, value) != value:
                    raise InputError(
                        f"run.dir: {self.path} holds another run: its {key} is {marker['identity'][key]}, not {value}. "
                        f"Choose another run.dir, or go on with that run: --config {self.path / 'config.yaml'}"
                    )
            if self._finished() and not self.checkpoints.steps():
                raise InputError(
                    f"run.dir: {self.path} holds a finished run whose checkpoints are gone, and starting again would "
                    "replace its results; choose another"
                )

    def _finished(self) -> bool:
        try:
            return read_versioned(self.path / "summary.json").get("status") == "finished"
        except (OSError, ValueError):
            return False


_SCORES = ("success_rate", "reward_mean")


def _identity(config: Config) -> dict[str, Any]:
    """What must stay the same for a run to be the same run."""
    critic = "a head" if config.critic.kind == "head" else config.critic.path or "a separate model"
    return {
        "model": "none (a dry run)" if config.dry_run else config.model.path,
        "adapter": config.model.adapter.describe() if config.model.adapter else "none",
        "algorithm": config.algorithm.name,
        "critic": critic if config.algorithm.name == "ppo" else "none",
        "seed": config.run.seed,
        "list of tasks": sorted(f"{entry.task} ({config.tasks[entry.task].env})" for entry in config.data.train),
        "run.init_from": config.run.init_from,
    }


def unused(folder: Path, pattern: str) -> Path:
    """The first of `pattern.format(1)`, `pattern.format(2)`, ... that the folder does not hold."""
    return next(path for number in itertools.count(1) if not (path := folder / pattern.format(number)).exists())


def find_checkpoint(path: Path, warn: Callable[[str], None], which: str = "last") -> Checkpoint:
    """The checkpoint at `path`; or, where that is a run folder, its "last", its "best" or that of a step."""
    if (path / MANIFEST).exists():
        return Checkpoint.open(path)
    if not (path / MARKER).exists():
        raise InputError(f"{path} is neither a checkpoint nor a run folder")
    folder = RunFolder(path)
    steps = folder.checkpoints.steps()
    if not steps:
        raise InputError(f"the run in {path} has no checkpoint")
    if which == "last" and (latest := folder.checkpoints.latest(warn)):
        return latest
    folder.load_rows()
    step = folder.best_step(steps) if which == "best" else int(which) if which.isdecimal() else None
    if step is None or step not in steps:
        raise InputError(f"the run in {path} has no checkpoint {which!r}; it has steps {', '.join(map(str, steps))}")
    return Checkpoint.open(folder.checkpoints.path(step))
