"""Runs every check of a config, whatever the earlier ones found."""

import asyncio
import io
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress

from rollmesh.config import Config
from rollmesh.config.schema import Machine
from rollmesh.doctor import host
from rollmesh.doctor.child import in_child
from rollmesh.doctor.findings import ClusterLock, Finding, Verdict
from rollmesh.doctor.tasks import TaskTrial, check_endpoints, check_episodes, describe_machine
from rollmesh.driver.preflight import run_preflight
from rollmesh.driver.start import check_training
from rollmesh.errors import InputError, RunError
from rollmesh.harness.host_lock import HostLock
from rollmesh.harness.registry import machines_of, size_of, with_turn_limit
from rollmesh.models.info import inspect_model
from rollmesh.store.files import MANIFEST
from rollmesh.store.folder import RunFolder
from rollmesh.store.paths import run_dir, with_absolute_paths
from rollmesh.utils.console import Console
from rollmesh.utils.redaction import describe
from rollmesh.utils.shutdown import in_thread

ClusterCheck = Callable[[Config, int, Sequence[str]], Awaitable[Sequence[Finding | ClusterLock]]]
"""Given a config, this host's GPU count and some machines: whether the plan fits, and the cluster's locks."""

_AT_ONCE = 8


class Examination:
    """`joining` says that a run would join a cluster, whose GPUs need not be this host's."""

    def __init__(
        self, config: Config, show: Callable[[Finding], None], check_cluster: ClusterCheck, joining: bool
    ) -> None:
        self._config = with_absolute_paths(config, run_dir(config))
        self._show, self._check_cluster, self._joining = show, check_cluster, joining
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def run(self, reply: str, wait: float) -> None:
        config = self._config
        gpus, finding = host.find_gpus()
        self._show(finding)
        size = await in_thread(self._check_model)
        if gpus and not (config.dry_run or self._joining):
            self._show_all(host.check_gpu_use(config, gpus, host.Size()))  # the memory is checked with the plan
        self._show_all([host.check_run_folder(config), host.check_disk(config, size or host.Size())])
        self._show(host.check_wandb(config.run.loggers))

        trials = self._find_trials(reply, wait)
        if size and {trial.name for trial in trials} == set(config.tasks):  # else it would repeat a failure
            await in_thread(self._check_start)
        by_machine = defaultdict(list)
        for trial in trials:
            by_machine[trial.machine and trial.machine.name].append(trial)
        of_cluster = await self._check_cluster(config, len(gpus), [name for name in by_machine if name])
        self._show_all(finding for finding in of_cluster if isinstance(finding, Finding))
        locks = {finding.machine: finding for finding in of_cluster if isinstance(finding, ClusterLock)}
        for name, sharing in by_machine.items():
            if name:
                self._show(_machine(sharing[0], locks.get(name, ClusterLock(name))))
        await asyncio.gather(*(self._try(sharing, locks.get(name or "")) for name, sharing in by_machine.items()))

    def _check_model(self) -> host.Size | None:
        if self._config.dry_run:
            self._show(Finding(Verdict.NOTE, "model", "none is loaded, since engine.name=scripted"))
            return host.Size()
        try:
            model = inspect_model(self._config.model)
            size = host.Size.of(model)
        except Exception as error:
            remedy = "Set model.path to a model's folder or its name on the hub; a gated one needs HF_TOKEN."
            self._show(Finding(Verdict.FAILED, "model", describe(error), remedy))
            return None
        sees = ", takes images" if model.image_token else ""
        detail = f"{model.name}: {size.total:,} parameters, a context of {model.context:,}{sees}"
        self._show(Finding(Verdict.OK, "model", detail))
        return size

    def _check_start(self) -> None:
        config, console = self._config, Console(said := io.StringIO())
        try:
            if config.data.train:
                folder = RunFolder(run_dir(config), console.warn)
                check_training(config, folder, console)
                folder.checkpoints.latest(console.warn, part=MANIFEST)  # from S3, no weights are fetched
            else:
                run_preflight(config, False, console)
            self._show(Finding(Verdict.OK, "start-up checks", "weights, rows, engine and prompts are in order"))
            for line in said.getvalue().splitlines():
                self._show(Finding(Verdict.NOTE, "start-up checks", line.removeprefix("warning: ")))
        except (InputError, RunError) as error:
            self._show(Finding(Verdict.FAILED, "start-up checks", str(error), "Change the setting that this names."))

    def _find_trials(self, reply: str, wait: float) -> list[TaskTrial]:
        trials = []
        for name, task in self._config.tasks.items():
            try:
                size_of(name, task)
                machines: Sequence[Machine | None] = machines_of(name, task)
                trials += [
                    TaskTrial(name, with_turn_limit(name, task), machine, reply, wait) for machine in machines or [None]
                ]
            except InputError as error:
                remedy = f"Correct tasks.{name}. Its `env` must be installed, or lie in the current folder."
                self._show(Finding(Verdict.FAILED, f"task {name}", str(error).removeprefix(f"task {name}: "), remedy))
        return trials

    async def _try(self, sharing: Sequence[TaskTrial], lock: ClusterLock | None) -> None:
        """One after the other, since they share a machine."""
        for trial in sharing:
            async with self._slots:
                found = await in_child(trial.label, check_endpoints, trial)
                if lock and lock.elsewhere:
                    why, remedy = "a job on another node has the machine", "Run this on that node, or after the job."
                    found.append(Finding(Verdict.SKIPPED, f"{trial.label}: episodes", why, remedy))
                else:
                    found += await in_child(trial.label, check_episodes, trial)
            if trial.machine:
                with suppress(OSError):
                    HostLock(trial.machine).view()  # after a fault, the machine's rest starts now
            self._show_all(found)

    def _show_all(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._show(finding)


def _machine(trial: TaskTrial, lock: ClusterLock) -> Finding:
    assert trial.machine
    try:
        return describe_machine(lock.machine, HostLock(trial.machine).view(), lock)
    except OSError as error:
        remedy = "Make that folder writable, or give every command the same other ROLLMESH_LOCK_DIR."
        return Finding(Verdict.FAILED, f"machine {lock.machine}", f"its lock file: {describe(error)}", remedy)
