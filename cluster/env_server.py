"""`rollmesh proxy` from start to end: checks, cluster, EnvProxy, HTTP server and teardown."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from rollmesh.cluster.connect import Cluster, connected, find_cluster
from rollmesh.cluster.launch import OnLogs
from rollmesh.config import Config
from rollmesh.errors import Interrupted, RunError
from rollmesh.models.info import stand_in_model
from rollmesh.serve.api.routes import make_app
from rollmesh.serve.api.sessions import HttpSessions, Offered
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import Stopper, in_thread
from rollmesh.web.server import Access, serving, url_of

log = logging.getLogger(__name__)
_GRACE_SECONDS = 2
"""What a call that is under way gets after a signal, so that its machine may come back clean."""


def proxy(config: Config, access: Access, port: int, idle: float, console: Console, on_logs: OnLogs) -> None:
    """Serve the config's tasks until a signal comes."""
    offered = {name: Offered.of(name, task) for name, task in config.tasks.items()}
    address = find_cluster()
    with access.listen(port) as listener:
        console.say(f"joining Ray at {address}" if address else "starting a private Ray cluster")
        with connected(address) as cluster:
            # There is no run folder, so the logs go beside Ray's own.
            logs = Path(cluster.scratch, f"rollmesh-proxy-{uuid.uuid4().hex[:6]}", "logs")
            logs.mkdir(parents=True)
            on_logs(logs)

            async def main() -> None:
                stopper = Stopper.on_signals()
                async with (
                    _http_sessions(config, offered, idle, cluster, logs, stopper) as sessions,
                    serving(make_app(sessions, access), listener) as server,
                ):
                    console.say(
                        f"EnvProxy ready at {url_of(listener)} with task(s) {', '.join(offered)}\n"
                        f"API: {url_of(listener)}/openapi.json\nlogs: {logs}\nCtrl-C stops it"
                    )
                    try:
                        await stopper.unless_asked(asyncio.shield(server))
                    finally:
                        await sessions.stop(_GRACE_SECONDS, config.close_limit)

            with suppress(Interrupted):  # the way to stop it
                asyncio.run(main())
    console.say("the EnvProxy has stopped")


@asynccontextmanager
async def _http_sessions(
    config: Config, offered: Mapping[str, Offered], idle: float, cluster: Cluster, logs: Path, stopper: Stopper
) -> AsyncIterator[HttpSessions]:
    """A run's Serve app, without a Policy. What this cannot remove, the janitor or the private cluster's end does."""
    from rollmesh.actors.common import on_node, this_node
    from rollmesh.actors.weight_store import StoredWeights, WeightStore
    from rollmesh.cluster.serve_app import ServeApp, close_environments, remove_app, start_janitor
    from rollmesh.serve.env_proxy import EnvProxyClient, share_runtime_env

    name, node, limit = logs.parent.name, this_node(), config.close_limit
    # It stays empty: it is the actor of the driver's whose death the janitor waits for.
    weights = StoredWeights(WeightStore.options(**on_node(node)).remote())  # type: ignore[attr-defined]
    machines = {task: offer.machines for task, offer in offered.items()}
    app = ServeApp(name, config, stand_in_model(config.model), machines, weights, share_runtime_env(), node, str(logs))

    async def start() -> EnvProxyClient:
        app.check()
        try:
            async with asyncio.timeout(config.cluster.start_timeout):
                if not cluster.private:
                    await start_janitor(name, weights, limit)
                handle, _ = await in_thread(lambda: app.deploy([]))
        except TimeoutError:
            raise RunError(f"the EnvProxy did not start within {config.cluster.start_timeout:g} s") from None
        return app.sessions(handle)

    try:
        yield HttpSessions(offered, await stopper.unless_asked(start()), idle)
    finally:
        remove = close_environments if cluster.private else remove_app
        try:
            await asyncio.wait_for(in_thread(lambda: remove(name, limit)), limit + 30)
        except Exception:
            log.warning("while stopping", exc_info=True)
