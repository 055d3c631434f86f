"""Wires one run's parts together on the connected cluster, and takes them down again."""

import asyncio
import logging
import re
import uuid
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from rollmesh.actors.collector import Collector
from rollmesh.actors.common import on_node, reply_of, this_node
from rollmesh.actors.policy_lock import BASE_KEY, Claim
from rollmesh.actors.ray_compat import ActorDiedError, ping
from rollmesh.actors.telemetry import Meter, keep_reporting
from rollmesh.actors.weight_store import StoredWeights, WeightStore
from rollmesh.cluster.connect import Cluster
from rollmesh.cluster.learner_client import LearnerClient
from rollmesh.cluster.memory import cluster_hardware
from rollmesh.cluster.plan import Plan, too_slow
from rollmesh.cluster.policy_server.client import Attachment
from rollmesh.cluster.serve_app import ServeApp, close_environments, remove_app, start_janitor
from rollmesh.driver.preflight import Findings
from rollmesh.driver.run import Run
from rollmesh.learner.settings import LearnerSettings
from rollmesh.loop import Learner
from rollmesh.serve import viewer
from rollmesh.serve.common import ACTOR_OPTIONS
from rollmesh.serve.env_proxy import EnvProxyClient, share_runtime_env
from rollmesh.serve.policy import PolicyClient, ReplicaPlacement
from rollmesh.sizing.check import fitted_settings
from rollmesh.sizing.host import this_host
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.names import run_name
from rollmesh.types import BASE_VERSION, Completion, Group, GroupSpec, Request
from rollmesh.utils import tracing
from rollmesh.utils.shutdown import in_thread

if TYPE_CHECKING:
    from rollmesh.cluster.ray_learner import RayTransport

log = logging.getLogger(__name__)
T = TypeVar("T")


class Mesh:
    """The run's `Batches`; and beside them, if the plan has workers, its `learner`."""

    def __init__(
        self, run: Run, found: Findings, plan: Plan, cluster: Cluster, served: Attachment | None = None
    ) -> None:
        self._served, self._server = served, found.server
        self._run, self._plan, self._cluster, self._model = run, plan, cluster, found.model
        config = self._config = run.config
        name = re.sub(r"[^A-Za-z0-9_-]", "_", run_name(config.run.name, run.folder.path))
        self.name = f"rollmesh-{name[-60:]}-{uuid.uuid4().hex[:6]}"
        self._logs = str(run.folder.path / "logs")
        self._close_limit = config.close_limit

        here = on_node(this_node())
        self.weights = StoredWeights(_start(WeightStore, here | {"name": f"{self.name}-WeightStore"}))
        options = here | ACTOR_OPTIONS | {"name": f"{self.name}-Collector"}
        self._collector = _start(
            Collector, options, config.tasks, found.model, config.faults.retries, self._logs, self.name
        )
        where = share_runtime_env(found.data), this_node(), self._logs
        self._app = ServeApp(self.name, config, found.model, found.machines, self.weights, *where, config.run.viewer)
        self._learner = LearnerClient(self.weights, self._sleep_policy if plan.placement == "colocated" else None)
        self._settings = LearnerSettings.of(config)
        self._workers: RayTransport | None = None
        self._policies: list[Any] = []
        self._waiting_for: set[str] = set()
        self._up = False
        meter = Meter(self.name)
        self._reporting = keep_reporting(lambda: meter.set_latest(run.folder.rows))
        self._key = f"run {self.name}" if run.training else BASE_KEY  # what a served Policy knows these weights by

    @property
    def learner(self) -> Learner | None:
        return self._learner if self._plan.workers else None

    async def fix_weights(self, checkpoint: Checkpoint | None, or_served: bool) -> int:
        """Before an evaluation starts. Returns the version of the checkpoint; of a served one; or else the model's."""
        if checkpoint:
            self._key = await in_thread(lambda: self.weights.publish_checkpoint(checkpoint))
            return checkpoint.step
        if or_served and self._served:
            offer = self._served.offer
            self._run.console.say(f"the Policy {self._served.name} serves {offer.checkpoint or self._model.name}")
            self._key = offer.key
            return offer.version
        return BASE_VERSION

    async def start(self) -> None:
        limit = self._config.cluster.start_timeout
        if self._served:  # first, so that a run that waits its turn holds no GPU
            who = f"the {'training run' if self._run.training else 'evaluation'} in {self._run.folder.name}"
            await self._served.claim(self.name, Claim(self._key, who, self.weights), limit, self._run.console)
        if self._plan.workers and self._plan.placement != "cpu":
            self._settings = await in_thread(self._fitted_settings)
        try:
            async with asyncio.timeout(limit):
                await self._with_policy(self._start_parts())
        except TimeoutError:
            raise too_slow(" and the ".join(sorted(self._waiting_for)) or "mesh", limit) from None
        self._up = True
        self._run.came_up()

    async def stop(self) -> None:
        self._reporting.cancel()
        ray.kill(self._collector)
        # A private cluster is about to end, with all that is in it. On a shared one, the janitor does what is left.
        remove = close_environments if self._cluster.private else remove_app
        parts = [self._workers.stop(wait=10 if self._up else 0)] if self._workers else []
        removing = asyncio.wait_for(in_thread(lambda: remove(self.name, self._close_limit)), self._close_limit + 30)
        for result in await asyncio.gather(removing, *parts, return_exceptions=True):
            if isinstance(result, Exception):
                log.warning("while stopping", exc_info=result)
        if self._up:  # else a deployment may still be on its way, and the janitor must wait for the driver's exit
            ray.kill(self.weights.store)

    async def collect(self, specs: Sequence[GroupSpec], version: int) -> list[Group]:
        await self._learner.release_gpus()
        return await self._with_policy(self._collect(specs, version))

    async def probe(self, request: Request) -> list[Completion]:
        await self._learner.release_gpus()
        faults = self._config.faults
        asking = self._collector.probe.remote(request, len(self._policies))
        limit = (faults.sample_timeout + 10) * (1 + faults.retries)
        return await self._with_policy(reply_of("Collector", asking, limit))

    async def _collect(self, specs: Sequence[GroupSpec], version: int) -> list[Group]:
        collecting = self._collector.collect.remote(specs, version)
        groups = asyncio.create_task(reply_of("Collector", collecting))
        limit = max(15, self._config.faults.patience)
        try:
            # A batch is bounded by the deadlines of its calls, for as long as the Collector is there to keep them.
            while not (await asyncio.wait([groups], timeout=5))[0]:
                await reply_of("Collector", self._collector.ping.remote(), limit)
                await self._check_learning(limit)
            await self._check_learning(limit)
            played, events = groups.result()
            tracing.adopt(events)
            return played
        finally:
            if groups.cancel():
                ray.cancel(collecting, recursive=False)

    async def _check_learning(self, limit: float) -> None:
        """Stop now if no update could be made or published: a batch may take hours, and the Learner can still save."""
        await reply_of("WeightStore", ping(self.weights.store), limit)
        if self._workers:
            self._workers.check()

    async def _with_policy(self, work: Awaitable[T]) -> T:
        return await (self._served.unless_gone(work) if self._served else work)

    def _fitted_settings(self) -> LearnerSettings:
        hardware = this_host() if self._cluster.private else cluster_hardware()
        return fitted_settings(self._config, self._model, self._plan.placement, hardware, self._run.console)

    async def _start_parts(self) -> None:
        plan = self._plan
        if not self._cluster.private:
            await start_janitor(self.name, self.weights, self._close_limit)
        if plan.placement == "colocated":
            gpus = await self._start_learner()
            await self._learner.release_gpus()
            await self._start_policy(plan.sites(gpus))
        elif plan.placement == "apart" and plan.tensor_parallel > 1:
            await self._start_policy(plan.sites())  # first, or single workers could leave no node with room for it
            await self._start_learner()
        else:
            await asyncio.gather(self._start_policy(plan.sites()), self._start_learner())

    async def _start_policy(self, placements: Sequence[ReplicaPlacement]) -> None:
        config, served, part = self._config, self._served, "Policy" if placements else "EnvProxy"
        self._waiting_for.add(part)
        proxy, self._policies = await in_thread(lambda: self._app.deploy(placements))
        if config.run.viewer:
            url = viewer.address(Path(self._logs))
            self._run.console.say(f"viewer: {url or 'not started; see logs/envproxy.log'}")
        engines = await asyncio.gather(*(reply_of("Policy", policy.ready.remote()) for policy in self._policies))
        if served:
            self._policies, engines = await served.replicas(), [f"{served.offer.engine}, served as {served.name}"]
        client = PolicyClient(self._policies, config.faults.sample_timeout, self._key if served else None)
        connecting = self._collector.connect.remote(
            EnvProxyClient(proxy, config.tasks, fused=True), self._server or client
        )
        await reply_of("Collector", connecting)
        self._waiting_for.remove(part)
        if engines:
            self._run.console.say(f"Policy ready: {engines[0]}")

    async def _start_learner(self) -> list[tuple[str, str]]:
        """The node and GPU of each worker."""
        if not self._plan.workers:
            return []
        from rollmesh.cluster.ray_learner import RayTransport  # imports Ray Train, which a dry run does without

        self._waiting_for.add("Learner")
        where = self._logs, self._cluster.scratch
        self._workers = RayTransport(self.name, self._settings, self._model, self._plan, *where)
        self._learner.connect(self._workers)
        workers = await self._workers.started()
        self._waiting_for.remove("Learner")
        self._run.console.say(f"Learner ready: {workers[0].description}")
        return [(worker.node, worker.gpu) for worker in workers]

    async def _sleep_policy(self) -> None:
        limit = self._config.faults.sample_timeout
        await asyncio.gather(*(reply_of("Policy", _put_to_sleep(policy), limit) for policy in self._policies))


async def _put_to_sleep(policy: Any) -> None:
    with suppress(ActorDiedError):  # then it holds no GPU, and the next replica waits for a request
        await policy.sleep.remote()


def _start(actor: Any, options: dict[str, Any], *args: Any) -> Any:
    return actor.options(**options).remote(*args)
