"""Wires one run's parts together on the connected cluster, replaces those that are lost, and takes them down again."""

import asyncio
import logging
import re
import uuid
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray.serve.exceptions import RayServeException

from rollmesh.actors.collector import Collector
from rollmesh.actors.common import on_node, reply_of, this_node
from rollmesh.actors.policy_lock import BASE_KEY, Claim
from rollmesh.actors.ray_compat import ActorDiedError, ActorUnavailableError
from rollmesh.actors.telemetry import Meter, keep_reporting
from rollmesh.actors.weight_store import StoredWeights, WeightStore
from rollmesh.cluster.collectors import Collectors, Share, shares_of
from rollmesh.cluster.connect import Cluster
from rollmesh.cluster.learner_client import LearnerClient
from rollmesh.cluster.memory import cluster_hardware
from rollmesh.cluster.placement import collector_options
from rollmesh.cluster.plan import Plan, too_slow
from rollmesh.cluster.policy_server.client import Attachment
from rollmesh.cluster.remote_logs import RemoteLogs
from rollmesh.cluster.room import await_room
from rollmesh.cluster.serve_app import ServeApp, close_environments, remove_app, start_janitor
from rollmesh.cluster.watching import Watchers, watch_replicas, watch_weights
from rollmesh.driver.preflight import Findings
from rollmesh.driver.run import Run
from rollmesh.errors import InputError, LearnerLost, Lost
from rollmesh.learner.settings import LearnerSettings
from rollmesh.loop import Learner
from rollmesh.rollout.collect import whole_groups
from rollmesh.serve import viewer
from rollmesh.serve.common import ACTOR_OPTIONS
from rollmesh.serve.env_proxy import share_runtime_env
from rollmesh.serve.policy import PolicyClient, ReplicaPlacement
from rollmesh.sizing.check import fitted_settings
from rollmesh.sizing.host import this_host
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.names import run_name
from rollmesh.types import BASE_VERSION, Completion, Group, GroupSpec, OpenGroup, Report, Request
from rollmesh.utils.shutdown import in_thread
from rollmesh.utils.waiting import reminding, unless_failed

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
        self._remote_logs = RemoteLogs(self._logs)
        self._close_limit = config.close_limit

        here = on_node(this_node())
        restarted = {"max_restarts": -1, "max_task_retries": -1}  # by Ray, since the replicas hold its handle
        self.weights = StoredWeights(_start(WeightStore, here | restarted | {"name": f"{self.name}-WeightStore"}))

        def start_collector(share: Share, suffix: str) -> Any:
            placement = None if found.server else share.placement  # its URL may mean something only on this node
            options = collector_options(placement, share.index) | ACTOR_OPTIONS
            options["name"] = f"{self.name}-Collector{suffix}"
            return _start(Collector, options, share.tasks, found.model, config.faults.retries, self._logs, self.name)

        self._silence = max(15, config.faults.patience)  # after which an actor counts as hung
        shares = shares_of({task: config.tasks[task] for task in found.machines}, config.cluster.collectors)
        self._collector = Collectors(shares, start_collector, run.restarts, self._silence)
        where = share_runtime_env(found.data), this_node(), self._logs
        self._app = ServeApp(self.name, config, found.model, found.machines, self.weights, *where, config.run.viewer)
        self._learner = LearnerClient(self.weights, self._sleep_policy if plan.placement == "colocated" else None)
        self._settings = LearnerSettings.of(config)
        self._workers: RayTransport | None = None
        self._policies: list[Any] = []
        self._waiting_for: set[str] = set()
        self._watchers = Watchers()
        self._failure = self._watchers.failure
        self._evaluated: Checkpoint | None = None
        self._up = False
        self.plays_on = plan.placement != "colocated"
        meter = Meter(self.name)
        self._reporting = keep_reporting(lambda: meter.set_latest(run.folder.rows))
        self._key = f"run {self.name}" if run.training else BASE_KEY  # what a served Policy knows these weights by

    @property
    def learner(self) -> Learner | None:
        return self._learner if self._plan.workers else None

    async def fix_weights(self, checkpoint: Checkpoint | None, or_served: bool) -> int:
        """Before an evaluation starts. Returns the version of the checkpoint; of a served one; or else the model's."""
        if checkpoint:
            self._evaluated = checkpoint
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
        self._app.check()
        if self._served:  # first, so that a run that waits its turn holds no GPU
            who = f"the {'training run' if self._run.training else 'evaluation'} in {self._run.folder.name}"
            await self._served.claim(self.name, Claim(self._key, who, self.weights), limit, self._run.console)
        if self._plan.workers and self._plan.placement != "cpu":
            self._settings = await in_thread(lambda: self._fitted_settings(self._plan))
        watching = watch_weights(self._run, self.weights.store, self._collector, self._publish_again, self._silence)
        self._watchers.add("WeightStore", watching)
        self._watchers.add("logs", self._remote_logs.follow())
        await self._in_time(self._start_parts())
        self._up = True
        self._run.came_up()

    async def stop(self) -> None:
        self._reporting.cancel()
        self._watchers.stop()
        self._collector.stop()
        # A private cluster is about to end, with all that is in it. On a shared one, the janitor does what is left.
        remove = close_environments if self._cluster.private else remove_app
        parts = [self._workers.stop(wait=10 if self._up else 0)] if self._workers else []
        removing = asyncio.wait_for(in_thread(lambda: remove(self.name, self._close_limit)), self._close_limit + 30)
        for result in await asyncio.gather(removing, *parts, return_exceptions=True):
            if isinstance(result, Exception):
                log.warning("while stopping", exc_info=result)
        await self._remote_logs.fetch(last=True)
        if self._up:  # else a deployment may still be on its way, and the janitor must wait for the driver's exit
            ray.kill(self.weights.store)

    async def collect(self, specs: Sequence[GroupSpec], version: int) -> list[Group]:
        return await whole_groups(self.play, specs, version)

    async def play(self, groups: Sequence[OpenGroup], version: int, report: Report) -> None:
        await self._learner.release_gpus()
        await self._unless_ended(self._collector.play(groups, version, report))

    async def probe(self, request: Request) -> list[Completion]:
        await self._learner.release_gpus()
        probing = self._collector.probe(request, lambda: len(self._policies))
        return await self.unless_learner_lost(self._unless_ended(probing))

    async def unless_learner_lost(self, work: Awaitable[T]) -> T:
        """A colocated sampler first finishes its batch, if it can: the new Learner will need its GPUs."""
        if not (workers := self._workers):
            return await unless_failed(work, self._failure)

        async def loss() -> Exception:
            lost = await asyncio.shield(workers.lost)
            if not self.plays_on:
                await self._collector.held.wait()
            return lost

        losing = asyncio.create_task(loss())
        try:
            return await unless_failed(work, losing, self._failure)
        finally:
            losing.cancel()

    async def replace_learner(self, lost: LearnerLost) -> None:
        while True:
            self._run.restarts.spend(lost)
            assert self._workers
            self._workers.abandon()
            if not self.plays_on:
                await self._remove_policy()
            self._plan = await self._unless_ended(await_room(self._run, self._plan, self._fits))
            try:
                await self._in_time(self._start_learner() if self.plays_on else self._start_colocated())
                return
            except LearnerLost as again:
                lost = again

    async def _unless_ended(self, work: Awaitable[T]) -> T:
        """By a part that could not be replaced, or by the end of a served Policy."""
        work = unless_failed(work, self._failure)
        return await (self._served.unless_gone(work) if self._served else work)

    async def _in_time(self, starting: Awaitable[object]) -> None:
        def parts() -> str:
            return " and the ".join(sorted(self._waiting_for)) or "mesh"

        limit = self._config.cluster.start_timeout
        try:
            with reminding(self._run.console.say, lambda: f"the {parts()} to start"):
                async with asyncio.timeout(limit):
                    await self._unless_ended(starting)
        except TimeoutError:
            raise too_slow(parts(), limit) from None

    def _fitted_settings(self, plan: Plan) -> LearnerSettings:
        config, probe = self._config, this_host if self._cluster.private else cluster_hardware
        sizes = {
            "learner": config.learner.model_copy(update={"workers": plan.workers}),
            "engine": config.engine.model_copy(update={"replicas": plan.replicas or config.engine.replicas}),
        }
        hardware = None if plan.placement == "cpu" else probe()
        return fitted_settings(
            config.model_copy(update=sizes), self._model, plan.placement, hardware, self._run.console
        )

    async def _fits(self, plan: Plan) -> bool:
        try:
            self._settings = await in_thread(lambda: self._fitted_settings(plan))
        except InputError as error:
            self._run.console.say(f"{plan.workers} Learner worker(s) would be too few: {str(error).splitlines()[0]}")
            return False
        return True

    async def _start_parts(self) -> None:
        plan = self._plan
        if not self._cluster.private:
            await start_janitor(self.name, self.weights, self._close_limit)
        if plan.placement == "colocated":
            await self._healed(self._start_colocated())
        elif plan.placement == "apart" and plan.tensor_parallel > 1:
            await self._start_policy(plan.sites())  # first, or single workers could leave no node with room for it
            await self._healed(self._start_learner())
        else:
            await asyncio.gather(self._start_policy(plan.sites()), self._healed(self._start_learner()))

    async def _healed(self, starting: Awaitable[object]) -> None:
        try:
            await starting
        except LearnerLost as lost:
            await self.replace_learner(lost)

    async def _start_colocated(self) -> None:
        gpus = await self._start_learner()
        await self._learner.release_gpus()
        assert self._workers
        await unless_failed(self._start_policy(self._plan.sites(gpus)), self._workers.lost)

    async def _start_policy(self, placements: Sequence[ReplicaPlacement]) -> None:
        served, part = self._served, "Policy" if placements else "EnvProxy"
        self._waiting_for.add(part)
        proxy, self._policies = await in_thread(lambda: self._app.deploy(placements))
        if self._config.run.viewer:
            url = viewer.address(Path(self._logs))
            self._run.console.say(f"viewer: {url or 'not started; see logs/envproxy.log'}")
        engines = await asyncio.gather(*map(self._loaded, self._policies))
        if served:
            self._policies, engines = await served.replicas(), [f"{served.offer.engine}, served as {served.name}"]
        sessions = self._app.sessions(proxy, fused=True)
        self._watchers.add("Collector", self._collector.keep_alive(sessions, self._server or self._sampler()))
        if placements:
            go_on_with = self._go_on_with if self.plays_on else None
            self._watchers.add("Policy", watch_replicas(self._run, self._policies, self._collector, go_on_with))
        await self._collector.connected()
        self._waiting_for.remove(part)
        if engines:
            self._run.console.say(f"Policy ready: {engines[0]}")

    async def _loaded(self, policy: Any) -> str:
        while True:
            try:
                return await reply_of("Policy", policy.ready.remote())
            except Lost as lost:  # Serve starts another
                self._run.restarts.spend(lost)
            except RayServeException:  # the handle has yet to hear that its app has been deployed again
                await asyncio.sleep(1)

    def _sampler(self) -> PolicyClient:
        return PolicyClient(self._policies, self._config.faults.sample_timeout, self._key if self._served else None)

    def _go_on_with(self, replicas: list[Any]) -> None:
        self._policies = replicas
        self._collector.switch(self._sampler())

    async def _remove_policy(self) -> None:
        """It is pinned to the GPUs of workers that are gone, and the next ones may get others."""
        self._watchers.stop("Policy", "Collector")
        self._collector.renew()
        self._policies = []
        with suppress(TimeoutError):  # Serve's own; the next deployment waits for the rest
            await in_thread(lambda: remove_app(self.name, self._close_limit))

    async def _start_learner(self) -> list[tuple[str, str]]:
        """The node and GPU of each worker."""
        if not self._plan.workers:
            return []
        from rollmesh.cluster.ray_learner import RayTransport  # imports Ray Train, which a dry run does without

        self._waiting_for.add("Learner")
        replacing, where = bool(self._workers), (self._logs, self._cluster.scratch)
        name = f"{self.name}-{self._run.restarts.total}" if replacing else self.name
        self._workers = RayTransport(name, self._settings, self._model, self._plan, *where, replacing)
        self._learner.connect(self._workers)
        workers = await self._workers.started()
        self._waiting_for.remove("Learner")
        self._run.console.say(f"Learner ready: {workers[0].description}")
        return [(worker.node, worker.gpu) for worker in workers]

    async def _publish_again(self) -> None:
        if self._plan.workers:
            await self._learner.publish_again()
        elif checkpoint := self._evaluated:
            await in_thread(lambda: self.weights.publish_checkpoint(checkpoint))
        else:
            await in_thread(lambda: self.weights.publish(BASE_VERSION, ()))

    async def _sleep_policy(self) -> None:
        """A replica on a dead node never answers, but the worker beside it is then lost too."""
        assert self._workers
        limit = self._config.faults.sample_timeout
        sleeping = asyncio.gather(*(reply_of("Policy", _put_to_sleep(policy), limit) for policy in self._policies))
        await unless_failed(sleeping, self._workers.lost, self._failure)


async def _put_to_sleep(policy: Any) -> None:
    while True:
        try:
            return await policy.sleep.remote()
        except ActorDiedError:  # then it holds no GPU, and the next replica waits for a request
            return
        except ActorUnavailableError:
            await asyncio.sleep(1)


def _start(actor: Any, options: dict[str, Any], *args: Any) -> Any:
    return actor.options(**options).remote(*args)
