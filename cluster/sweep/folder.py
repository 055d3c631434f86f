"""A sweep's folder. With the trials' own run folders inside it, it holds all that resuming needs."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollmesh.cluster.sweep.results import Trial, TrialStatus, rows_in
from rollmesh.cluster.sweep.space import Candidate, Point
from rollmesh.config import Config, dump_config, load_config, secrets
from rollmesh.errors import InputError
from rollmesh.store.files import FORMAT, LOCK, held, read_versioned, to_json, write_atomically
from rollmesh.store.folder import RunFolder
from rollmesh.store.names import SWEEP_MARKER as MARKER
from rollmesh.store.paths import durable, run_dir, unused, with_absolute_paths

_LENGTH = {"run.steps", "run.epochs"}
# Length, resources and addresses. After any other change, earlier trials would not compare with later ones.
_MAY_CHANGE = re.compile(
    r"run\.(?!seed|init_from).*|(cluster|faults|learner)\..*|engine\.(?!replies).*|rollout\.max_concurrent"
    r"|tasks\..*\.(config|machines|timeouts|max_concurrent|isolated)(\..*)?"
)


def sweep_dir(config: Config) -> Path:
    if config.run.dir is None:
        default = run_dir(config)
        return default.with_name(f"{default.name}-sweep")  # the default folder stays free for training
    if "://" in config.run.dir:
        raise InputError(f"run.dir: a sweep follows its trials on disk, so it needs a folder, not {config.run.dir}")
    return durable(config.run.dir)


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"
        self._records: dict[str, dict[str, Any]] = {}
        self._id = uuid.uuid4().hex[:6]

    def trials(self, candidates: Sequence[Candidate], warn: Callable[[str], None] = lambda _: None) -> list[Trial]:
        """A trial for each candidate, as far as earlier commands took it. This writes nothing."""
        self._records = self._read()
        names = {_identity(record["point"]): name for name, record in self._records.items()}
        trials, changes = [], set()
        for candidate in candidates:
            name = names.setdefault(_identity(candidate.point), f"trial-{len(names):03d}")
            trial = Trial(candidate.point, with_absolute_paths(candidate.config, self.path / name), self.path / name)
            if name in self._records and any(row["step"] for row in rows_in(trial.folder)):
                changes |= (changed := self._changes(trial))
                status = TrialStatus(self._records[name]["status"])
                done = status == TrialStatus.STOPPED_EARLY or (status == TrialStatus.FINISHED and not changed & _LENGTH)
                trial.status = status if done else TrialStatus.UNFINISHED
            if not trial.settled:
                RunFolder(trial.folder).check("train", trial.config)
            trials.append(trial)
        if changes & _LENGTH:
            warn("the trials' length has changed; one that is already longer is ranked by its last score")
        if changes := changes - _LENGTH:
            warn(f"{', '.join(sorted(changes))} changed since earlier trials ran; their results still count")
        return trials

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for one command, making it if need be."""
        with held(self.path, str(self.path)):
            self._records = self._read()
            self.record([])
            for folder in (self.logs, self.path / "configs"):
                folder.mkdir(exist_ok=True)
            yield

    def record(self, trials: Sequence[Trial]) -> None:
        """Trials of earlier commands keep their records, and so their names."""
        self._records |= {trial.name: {"point": trial.point, "status": trial.status} for trial in trials}
        write_atomically(
            self.path / MARKER, to_json({"format": FORMAT, "id": self._id, "trials": self._records}, indent=2)
        )

    def write_config(self, trial: Trial) -> Path:
        write_atomically(path := self._config_path(trial), dump_config(trial.config))
        return path

    def write_table(self, text: str) -> Path:
        write_atomically(path := self.path / "results.csv", text)
        return path

    def write_best(self, trial: Trial) -> Path:
        """Its run.dir is a folder of its own. A file that it replaces, which may hold edits, is kept beside it."""
        config = with_absolute_paths(trial.config, self.path / f"best-{trial.name}")
        path, text = self.path / "best.yaml", dump_config(config).encode()
        if path.exists() and (old := path.read_bytes()) != text:
            write_atomically(unused(self.path, "best.earlier-{}.yaml"), old)
        write_atomically(path, text)
        return path

    def _config_path(self, trial: Trial) -> Path:
        return self.path / "configs" / f"{trial.name}.yaml"

    def _changes(self, trial: Trial) -> set[str]:
        """The keys in which the trial differs from what it last ran with."""
        path = self._config_path(trial)
        if not path.exists() or path.read_bytes() == dump_config(trial.config).encode():
            return set()
        earlier = load_config([str(path)])
        old, new = (dict(_leaves(secrets.concealed(config.model_dump())[0])) for config in (earlier, trial.config))
        changed = {key for key in old | new if old.get(key) != new.get(key)} - {"run.dir"}
        for key in sorted(changed):
            if not _MAY_CHANGE.fullmatch(key) or (key == "engine.name" and earlier.dry_run != trial.config.dry_run):
                raise InputError(
                    f"run.dir: {self.path} holds another sweep: {trial.name} ran with {key}={old.get(key)}, not "
                    f"{new.get(key)}. Choose another run.dir"
                )
        return changed

    def _read(self) -> dict[str, dict[str, Any]]:
        try:
            names = {path.name for path in self.path.iterdir()} - {LOCK, f".{MARKER}.partial"}
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise InputError(f"run.dir: cannot use {self.path}: {error.strerror}") from None
        if names and MARKER not in names:
            raise InputError(
                f"run.dir: {self.path} is not empty (it holds {min(names)}), and is no sweep; choose another"
            )
        try:
            stored = read_versioned(self.path / MARKER) if names else {"trials": {}}
            records, self._id = stored["trials"], stored.get("id", self._id)
            return {
                name: {"point": dict(record["point"]), "status": TrialStatus(record["status"])}
                for name, record in records.items()
            }
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"run.dir: {self.path / MARKER} is damaged, or is not rollmesh's") from None


def _identity(point: Point) -> frozenset[tuple[str, str]]:
    return frozenset(point.items())


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}" if key else name)
    else:
        yield key, value
