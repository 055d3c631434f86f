"""Runs a config from start to end: checks, run folder, cluster, loop and teardown."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rollmesh.cluster.connect import connected, find_cluster
from rollmesh.config import Config
from rollmesh.console import Console
from rollmesh.errors import Interrupted
from rollmesh.loop import Training
from rollmesh.preflight import Findings, check_fits, preflight
from rollmesh.run import Run
from rollmesh.stopping import in_thread
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.folder import RunFolder, find_checkpoint, unused
from rollmesh.store.paths import run_dir, with_absolute_paths
from rollmesh.types import BASE_VERSION

if TYPE_CHECKING:
    from rollmesh.cluster.mesh import Mesh

OnLogs = Callable[[Path], None]
"""Told the log folder once it exists."""


def train(config: Config, console: Console, on_logs: OnLogs = lambda _: None) -> None:
    """Train, or go on from the run folder's last checkpoint."""
    folder = RunFolder(run_dir(config))
    config = with_absolute_paths(config, folder.path)
    folder.check("train", config)
    address = find_cluster()
    # A run that has a checkpoint of its own no longer needs the one that it started from.
    start_from = None if folder.checkpoints.steps() else _initial_weights(config, console)
    found = preflight(config, training=True)

    with folder.claimed("train", config):
        on_logs(folder.path / "logs")
        resume = folder.checkpoints.latest(console.warn)
        run = Run(config, found.schedule, folder, console)
        folder.load_rows()
        if not resume and folder.rows and (lost := folder.rows[-1]["step"]):
            console.warn(f"the run ended at step {lost}, before its first checkpoint, so it starts again from step 0")
        training = Training(run, resume, start_from)
        console.say(f"run folder: {folder.path}")
        with run.summarised():
            if training.finished:
                console.say(f"this run is already at step {training.step}; raise run.steps, or choose another run.dir")
                return
            folder.write_config(config)
            if origin := resume or start_from:
                console.say(f"{'resuming' if resume else 'starting'} from {origin.path}")
            _on_mesh(run, found, address, lambda mesh: training.train(mesh, mesh.learner))
    console.say(f"finished {training.step} steps")


def evaluate(config: Config, console: Console, on_logs: OnLogs = lambda _: None, which: str = "last") -> None:
    """Evaluate a checkpoint of the training run in `run.dir`; failing that `run.init_from`, or else the model."""
    path = run_dir(config)
    checkpoint = None
    if RunFolder(path).kind() == "train":
        if not config.dry_run:
            check_fits(checkpoint := find_checkpoint(path, console.warn, which), with_absolute_paths(config, path))
        path = unused(path / "evals", "{}")
    elif config.run.dir is None:
        path = path.with_name(f"{path.name}-eval")  # the default folder stays free for training
    folder = RunFolder(path)
    config = with_absolute_paths(config, path)
    folder.check("eval", config)
    address = find_cluster()
    checkpoint = checkpoint or _initial_weights(config, console, which)
    found = preflight(config, training=False)

    async def work(mesh: "Mesh") -> None:
        if checkpoint:
            publishing = in_thread(lambda: mesh.weights.publish(checkpoint.step, checkpoint.chunks("model")))
            await run.stopper.unless_asked(publishing)
        await run.evaluate(mesh, checkpoint.step if checkpoint else 0, checkpoint.step if checkpoint else BASE_VERSION)

    with folder.claimed("eval", config):
        on_logs(folder.path / "logs")
        folder.write_config(config)
        console.say(f"evaluating {checkpoint.path if checkpoint else found.model.name} into {folder.path}")
        run = Run(config, found.schedule, folder, console, training=False)
        with run.summarised():
            _on_mesh(run, found, address, work)


def _initial_weights(config: Config, console: Console, which: str = "last") -> Checkpoint | None:
    if config.run.init_from is None or config.dry_run:
        return None
    checkpoint = find_checkpoint(Path(config.run.init_from), console.warn, which)
    check_fits(checkpoint, config)
    return checkpoint


def _on_mesh(run: Run, found: Findings, address: str | None, work: Callable[["Mesh"], Awaitable[None]]) -> None:
    run.console.say(f"joining Ray at {address}" if address else "starting a private Ray cluster")
    with connected(address) as cluster:
        from rollmesh.cluster.mesh import Mesh
        from rollmesh.cluster.plan import cluster_nodes, make_plan

        plan = make_plan(run.config, cluster_nodes(), run.training)
        run.console.say(f"starting {plan.describe()}, with {found.model.name}")

        async def main() -> None:
            with _stopping_on_signals(run):
                mesh = Mesh(run, found, plan, cluster)
                try:
                    await run.stopper.unless_asked(mesh.start())
                    await work(mesh)
                except Exception as error:
                    if run.stopper.asked and not isinstance(error, Interrupted):  # the signal hit our workers too
                        raise Interrupted("stopped on request") from error
                    raise
                finally:
                    await mesh.stop()

        asyncio.run(main())


@contextmanager
def _stopping_on_signals(run: Run) -> Iterator[None]:
    """The first signal lets an update finish and saves a checkpoint. The second ends the process at once."""

    def stop() -> None:
        if run.stopper.asked:
            os._exit(1)  # as safe as a kill: saves are atomic, and the cluster or the janitor cleans up
        run.stopper.ask()
        run.summarise()  # now, since `ray job stop` allows three seconds
        run.console.say("stopping; press Ctrl-C again to stop without saving")

    loop = asyncio.get_running_loop()
    numbers = signal.SIGINT, signal.SIGTERM
    for number in numbers:
        loop.add_signal_handler(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
