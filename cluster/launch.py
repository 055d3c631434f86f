"""Runs a config from start to end: checks, run folder, cluster, loop and teardown."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rollmesh.cluster.connect import connected, find_cluster
from rollmesh.config import Config
from rollmesh.driver.checkpoint_choice import BASE, as_path, choose_checkpoint, origin_of
from rollmesh.driver.preflight import Findings, run_preflight
from rollmesh.driver.run import Run
from rollmesh.driver.signals import run_until_stopped
from rollmesh.driver.start import changed_settings, check_training
from rollmesh.errors import InputError, Interrupted
from rollmesh.loggers.driver import logged
from rollmesh.loop import Training
from rollmesh.rollout import pass_rates
from rollmesh.store.episode_log import BatchId
from rollmesh.store.folder import RunFolder
from rollmesh.store.names import run_name
from rollmesh.store.paths import run_dir, unused, with_absolute_paths
from rollmesh.store.s3.client import shown
from rollmesh.store.splits import write_splits
from rollmesh.types import BASE_VERSION
from rollmesh.utils.console import Console
from rollmesh.utils.process_tuning import collect_rarely, importing

if TYPE_CHECKING:
    from rollmesh.cluster.local import LocalMesh
    from rollmesh.cluster.mesh import Mesh

    AnyMesh = Mesh | LocalMesh

SHARED_POLICY = "ROLLMESH_SWEEP_POLICY"
"""Names the Policy of a trial's sweep. In `engine.attach`, the name would be stored with the run, and outlive it."""

OnLogs = Callable[[Path], None]
"""Told the log folder once it exists."""
OnMesh = Callable[["AnyMesh"], Awaitable[None]]
MakeMesh = Callable[[], Awaitable["AnyMesh"]]


def train(config: Config, console: Console, on_logs: OnLogs = lambda _: None, may_exit: bool = True) -> Path:
    """Train, or go on from the run folder's last checkpoint. Returns that folder.

    With `may_exit`, a second Ctrl-C ends the process.
    """
    folder = RunFolder(run_dir(config), console.warn)
    config = with_absolute_paths(config, folder.path)
    folder.check("train", config)
    address = _find_cluster(config)
    with importing():
        found, start_from = check_training(config, folder, console)
    config = found.applied_to(config)

    with folder.claimed("train", config):
        on_logs(folder.path / "logs")
        resume = folder.checkpoints.latest(console.warn)
        run = Run(config, found.schedule, folder, console)
        folder.load_rows()
        reached = folder.last_step
        training = Training(run, resume, start_from, found.model)
        console.say(f"run folder: {folder.name}")
        if not training.finished:
            if (resume or reached) and (changes := changed_settings(folder.path / "config.yaml", config)):
                console.warn("\n  ".join(["the run resumes with other settings:", *changes]))
            write_splits(folder.path, found.schedule.splits.records)
            folder.write_config(config)
        with logged(config, folder, console), run.summarised():
            if training.finished:
                console.say(f"this run is already at step {training.step}; raise run.steps, or choose another run.dir")
                return folder.path
            if origin := resume or start_from:
                console.say(f"{'resuming' if resume else 'starting'} from {shown(origin.path)}")
            if folder.last_step > training.step:
                console.say(f"steps {training.step + 1} to {folder.last_step} are redone from the episode log")
            if reached > folder.last_step:
                console.warn(
                    f"steps {folder.last_step + 1} to {reached} came after the last checkpoint, and cannot be redone "
                    "as they were. They are taken again, with those of their episodes that still apply"
                )
            _on_mesh(run, found, address, lambda mesh: training.train(mesh, mesh.learner), may_exit)
    console.say(f"finished {training.step} steps")
    return folder.path


def evaluate(
    config: Config, console: Console, on_logs: OnLogs = lambda _: None, which: str = "last", may_exit: bool = True
) -> Path:
    """Evaluate the server at `engine.url`, or the checkpoint that `which` picks; with neither, the model as it is."""
    url, asked = config.engine.url, config.model.path
    if url and which != "last":
        raise InputError("--checkpoint cannot go with a URL: that server has its own weights")
    path = run_dir(config)
    # The default folder's run has nothing to do with a checkpoint that is given by its path.
    trained = path if (config.run.dir or not as_path(which)) and RunFolder(path).kind() == "train" else None
    if trained:
        path = unused(path / "evals", "{}")
    elif config.run.dir is None:
        path = path.with_name(f"{path.name}-eval")  # the default folder stays free for training
    folder = RunFolder(path, console.warn)
    config = with_absolute_paths(config, path)
    folder.check("eval", config)
    address = _find_cluster(config)
    checkpoint = None if url else choose_checkpoint(config, trained, which, console)
    found = run_preflight(_with_model(config, asked) if url else config, False, console, origin_of(checkpoint))
    found = replace(found, model=replace(found.model, from_checkpoint=bool(checkpoint)))
    config = found.applied_to(config)
    if url:
        config = _with_model(config, found.model.name)
    or_served = bool(config.engine.attach and not checkpoint and which != BASE)
    version = BASE_VERSION

    async def prepare(mesh: "AnyMesh") -> None:
        nonlocal version
        version = await mesh.fix_weights(checkpoint, or_served)

    async def work(mesh: "AnyMesh") -> None:
        groups = await run.evaluate(mesh, max(version, 0), version)
        pass_rates.write_pass_rates(
            path / pass_rates.FILE, groups, config.tasks, found.schedule.sizes, found.schedule.keys
        )
        folder.episode_log.remove(BatchId("eval", max(version, 0)))
        console.say(f"pass rates by item: {folder.name}/{pass_rates.FILE}")

    with folder.claimed("eval", config):
        on_logs(folder.path / "logs")
        folder.write_config(config)
        model = f"the Policy {config.engine.attach}" if or_served else found.model.name + (f" at {url}" if url else "")
        console.say(f"evaluating {shown(checkpoint.path) if checkpoint else model} into {folder.name}")
        run = Run(config, found.schedule, folder, console, training=False)
        with logged(config, folder, console, training=False), run.summarised():
            _on_mesh(run, found, address, work, may_exit, prepare)
    return path


def _with_model(config: Config, name: str) -> Config:
    """A server's name for a model is no path of this host's."""
    return config.model_copy(update={"model": config.model.model_copy(update={"path": name})})


def _find_cluster(config: Config) -> str | None:
    if config.cluster.local:
        return None
    name = config.engine.attach
    address = find_cluster(name)
    if name and not address:
        raise InputError(
            f"engine.attach: no Policy named {name} is served on this host, and there is no Ray cluster to look in. "
            f"Start `rollmesh serve --name {name}`, or set RAY_ADDRESS to its cluster"
        )
    return address


def _on_mesh(
    run: Run, found: Findings, address: str | None, work: OnMesh, may_exit: bool, prepare: OnMesh | None = None
) -> None:
    unless_asked = run.stopper.unless_asked
    with _local(run, found) if run.config.cluster.local else _on_ray(run, found, address) as make_mesh:

        async def main() -> None:
            mesh = await make_mesh()
            try:
                if prepare:
                    await unless_asked(prepare(mesh))
                await unless_asked(mesh.start())
                await work(mesh)
            except Exception as error:
                if run.stopper.asked and not isinstance(error, Interrupted):  # the signal hit our workers too
                    raise Interrupted("stopped on request") from error
                raise
            finally:
                await mesh.stop()

        run_until_stopped(run, main, may_exit)


@contextmanager
def _local(run: Run, found: Findings) -> Iterator[MakeMesh]:
    from rollmesh.cluster.local import LocalMesh

    async def make() -> "AnyMesh":
        return LocalMesh(run, found)

    yield make


@contextmanager
def _on_ray(run: Run, found: Findings, address: str | None) -> Iterator[MakeMesh]:
    collect_rarely()
    config = run.config
    if shared := os.environ.pop(SHARED_POLICY, None):
        config = config.model_copy(update={"engine": config.engine.model_copy(update={"attach": shared})})
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        run.console.say("using the Ray cluster that this process is connected to")
    else:
        run.console.say(f"joining Ray at {address}" if address else "starting a private Ray cluster")
    title = f"{'train' if run.training else 'eval'} {run_name(config.run.name, run.folder.path)}"
    with connected(address, title, config.cluster.dashboard, run.console.warn) as cluster:
        if config.cluster.dashboard:
            run.console.say(cluster.describe_dashboard())
        from rollmesh.cluster.mesh import Mesh
        from rollmesh.cluster.plan import cluster_nodes, make_plan
        from rollmesh.cluster.policy_server.client import Attachment

        async def make() -> "AnyMesh":
            served = None
            if name := config.engine.attach:
                served = await run.stopper.unless_asked(Attachment.find(name, config, found.model, run.console))
            plan = make_plan(config, cluster_nodes(), run.training, served.offer.gpus if served else 0)
            run.console.say(f"starting {plan.describe()}, with {found.model.name}")
            return Mesh(run, found, plan, cluster, served)

        yield make
