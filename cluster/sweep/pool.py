"""A sweep's waiting and running trials: starts each once it fits, and notes how it ended.

`capacity.py` says why this queue is not left to Tune.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import ray

from rollmesh.cluster.plan import cluster_nodes, make_plan
from rollmesh.cluster.sweep.capacity import fits, free_nodes, host_has_memory
from rollmesh.cluster.sweep.folder import SweepFolder
from rollmesh.cluster.sweep.results import Trial, TrialStatus
from rollmesh.cluster.sweep.shared_policy import SharedPolicy
from rollmesh.cluster.sweep.space import naming, spell
from rollmesh.cluster.sweep.trial import TrialProcess
from rollmesh.errors import RunError
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import STOPPING

_SIGNAL_SECONDS = 1
"""`ray job stop` signals the trials as well as the sweep. They get this long to show that they have heard it."""


class Pool:
    """Needs a connected cluster. `on_change` is told each trial whose status has changed."""

    def __init__(
        self,
        trials: Sequence[Trial],
        folder: SweepFolder,
        console: Console,
        concurrency: int | None,
        on_change: Callable[[Trial], None],
        policy: SharedPolicy | None = None,
    ) -> None:
        self._policy = policy
        self._folder, self._console, self._concurrency, self._on_change = folder, console, concurrency, on_change
        self.waiting = deque(trials)
        self.running: dict[str, TrialProcess] = {}
        self.stopping = self._said_stopping = False
        self._idle_since, self._said_waiting = time.monotonic(), False
        self._plans, nodes = {}, cluster_nodes()
        for trial in trials:
            with naming(trial.point):
                self._plans[trial.name] = make_plan(trial.config, nodes, training=True)

    def start_next(self) -> TrialProcess | None:
        """In order, so that small trials never keep a large one out."""
        if self.stopping or not self.waiting:
            return None
        trial = self.waiting[0]
        if not self._has_capacity(trial):
            if not self.running:
                self._wait_for_other_jobs(trial)
            return None
        self.waiting.popleft()
        self._set(trial, TrialStatus.UNFINISHED)
        log, address = self._folder.logs / f"{trial.name}.log", ray.get_runtime_context().gcs_address
        config, policy = self._folder.write_config(trial), self._policy.name if self._policy else None
        process = self.running[trial.name] = TrialProcess(trial, config, log, address, policy)
        self._console.say(f"{trial.name} started: {spell(trial.point)}")
        return process

    def stop_early(self, name: str) -> bool:
        """False if the trial has ended already."""
        if process := self.running.get(name):
            self._set(process.trial, TrialStatus.STOPPED_EARLY)
            process.stop()
        return process is not None

    def poll(self) -> None:
        if self.stopping and self.running and not self._said_stopping:
            self._said_stopping = True
            self._console.say(STOPPING)
        for name, process in list(self.running.items()):
            if self.stopping:
                process.stop(_SIGNAL_SECONDS)
            if (status := process.poll()) is None:
                continue
            del self.running[name]
            self._idle_since, self._said_waiting = time.monotonic(), False
            if status == 0:
                self._set(process.trial, TrialStatus.FINISHED)
                self._console.say(f"{name} finished")
            elif process.trial.status == TrialStatus.UNFINISHED and not self.stopping:
                self._fail(process.trial, process.error(), f" (see {process.log})")

    def check_progress(self) -> None:
        """Waiting for resources has its own deadline, so this one passes only if Tune has stopped asking for trials."""
        if self.running or not self.waiting:
            return
        limit = 60 + max(trial.config.cluster.start_timeout for trial in self.waiting)
        if time.monotonic() - self._idle_since > limit:
            raise RunError(f"Ray Tune started no trial for {limit:g} s; look at `ray status`")

    def stop(self) -> None:
        """Start no more trials, and have `poll` tell those that run to save and end."""
        self.stopping = True

    def close(self) -> None:
        """Stop what still runs, and wait for it."""
        self.stop()
        while self.running:
            self.poll()
            time.sleep(0.1)

    def _has_capacity(self, trial: Trial) -> bool:
        plan = self._plans[trial.name]
        if self._policy:
            return not self.running and fits(replace(plan, replicas=0), free_nodes(), [])
        # On CPUs a trial reserves next to nothing but uses every core, so Ray's accounts would let in far too many.
        limit = self._concurrency or (1 if plan.placement == "cpu" else None)
        if limit and len(self.running) >= limit:
            return False
        attached = trial.config.engine.attach  # a served Policy holds one run's weights at a time
        if attached and any(other.trial.config.engine.attach == attached for other in self.running.values()):
            return False
        starting = [self._plans[name] for name, process in self.running.items() if not process.up()]
        if self.running and not self._concurrency and not host_has_memory(1 + len(starting)):
            return False
        return fits(plan, free_nodes(), starting)

    def _wait_for_other_jobs(self, trial: Trial) -> None:
        waited, limit = time.monotonic() - self._idle_since, trial.config.cluster.start_timeout
        needs = self._plans[trial.name].describe()
        if waited > limit:
            self._fail(self.waiting.popleft(), f"no room for {needs} within {limit:g} s (cluster.start_timeout)")
        elif waited > 5 and not self._said_waiting:
            self._said_waiting = True
            self._console.say(f"{trial.name} waits for other jobs to leave room for {needs}")

    def _fail(self, trial: Trial, error: str, where: str = "") -> None:
        trial.error = error
        self._set(trial, TrialStatus.FAILED)
        self._console.warn(f"{trial.name} failed: {error}{where}")
        if self._policy:  # it may have been the cause, so later trials start their own
            self._policy.stop()
            self._policy = None

    def _set(self, trial: Trial, status: TrialStatus) -> None:
        trial.status = status
        self._on_change(trial)
