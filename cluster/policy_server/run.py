"""`rollmesh serve` from start to end: checks, cluster, Policy, HTTP server and teardown."""

import asyncio
import socket
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from rollmesh.cluster.connect import connected, find_cluster, make_policy_folder
from rollmesh.cluster.launch import OnLogs
from rollmesh.cluster.policy_server.local_head import background_head
from rollmesh.config import Config
from rollmesh.driver.checkpoint_choice import BASE, as_path, choose_checkpoint
from rollmesh.driver.preflight import check_engine
from rollmesh.engines import as_sampled
from rollmesh.errors import InputError, Interrupted
from rollmesh.models.chat_template import template_to_imitate
from rollmesh.models.info import ModelInfo, inspect_model, stand_in_model
from rollmesh.rollout.render import Renderer
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.folder import RunFolder
from rollmesh.store.paths import run_dir, with_absolute_paths
from rollmesh.store.s3.client import shown
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import Stopper
from rollmesh.web.server import Access, serving, url_of

_USUAL_PORT = 8000


def listen(access: Access, port: int | None) -> socket.socket:
    """Unless a port was asked for, a second Policy on this host takes any."""
    if port is None:
        with suppress(InputError):
            return access.listen(_USUAL_PORT)
    return access.listen(port or 0)


def serve(
    config: Config, name: str, access: Access, listener: socket.socket, console: Console, on_logs: OnLogs, which: str
) -> None:
    """Keep a Policy up until a signal comes. It holds a checkpoint only where the arguments point at one."""
    if config.engine.url:
        raise InputError("engine.url names another server, and `rollmesh serve` is one; leave it out")
    address = find_cluster(name)
    path = run_dir(config)
    # The default folder may hold any earlier run, and a named one may be for a run that is yet to train.
    named = not as_path(which) and (config.run.dir or which not in ("last", BASE))
    run = path if named and RunFolder(path).kind() == "train" and RunFolder(path).checkpoints.steps() else None
    config = with_absolute_paths(config, path)
    config = config.model_copy(update={"engine": config.engine.model_copy(update={"attach": None})})
    checkpoint = choose_checkpoint(config, run, which, console)
    check_engine(config)
    model = stand_in_model(config.model) if config.dry_run else as_sampled(config.engine, inspect_model(config.model))
    model = replace(model, from_checkpoint=bool(checkpoint))
    if config.dry_run:
        model = replace(model, imitates=template_to_imitate(config.model, console.warn))

    on_logs(logs := make_policy_folder(name))
    console.say(f"joining Ray at {address}" if address else "starting a Ray cluster for this host alone")
    head = nullcontext(address) if address else background_head(logs, config.cluster.start_timeout)
    with head as joined, connected(joined):
        where = f"the Ray cluster at {address}" if address else "this host"
        asyncio.run(_serve_until_stopped(name, config, model, checkpoint, console, logs, where, access, listener))
    console.say(f"the Policy {name} has stopped")


async def _serve_until_stopped(
    name: str,
    config: Config,
    model: ModelInfo,
    checkpoint: Checkpoint | None,
    console: Console,
    logs: Path,
    where: str,
    access: Access,
    listener: socket.socket,
) -> None:
    from rollmesh.cluster.plan import cluster_nodes, make_plan
    from rollmesh.cluster.policy_server.deployment import PolicyServer
    from rollmesh.serve.api.chat import chat_app

    stopper = Stopper.on_signals()
    plan = make_plan(config, cluster_nodes(), training=False)
    policy = PolicyServer(name, config, model, plan, str(logs))
    console.say(f"starting {plan.describe()}, with {shown(checkpoint.path) if checkpoint else model.name}")
    try:
        with suppress(Interrupted):  # the way to stop it
            offer = await stopper.unless_asked(policy.start(checkpoint))
            arguments = f"engine.attach={name} {offer.settings}".strip()
            async with serving(chat_app(policy.client, Renderer(model), access, policy.in_the_way), listener):
                console.say(
                    f"Policy {name} ready: {offer.engine}\nlogs: {logs}\nOpenAI API: {url_of(listener)}/v1\n"
                    f"Attach to it from {where}:\n"
                    f"  rollmesh train {arguments}\n  rollmesh eval {arguments}\nCtrl-C stops it"
                )
                await stopper.unless_asked(policy.report(console))
    finally:
        await policy.stop()
