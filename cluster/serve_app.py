"""The Serve app of a run or of a served Policy: deploying it, and removing it even when the driver cannot."""

import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from rollmesh.actors.common import on_node, reply_of, this_node
from rollmesh.actors.machine_lock import NAMESPACE
from rollmesh.actors.ray_compat import ActorDiedError, get_deployment_handle, ping
from rollmesh.actors.weight_store import StoredWeights
from rollmesh.cluster.placement import actor_options, check_placements
from rollmesh.cluster.plan import CPU_RESERVATION
from rollmesh.config import Config
from rollmesh.config.schema import Machine
from rollmesh.models.info import ModelInfo
from rollmesh.serve.common import ACTOR_OPTIONS, DEPLOYMENT_OPTIONS
from rollmesh.serve.env_proxy import EnvProxy, EnvProxyClient
from rollmesh.serve.policy import Policy, ReplicaPlacement
from rollmesh.serve.served_policy import ServedPolicy, ServedSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServeApp:
    """`home` is `share_runtime_env()`, and `node` the driver's node. A `viewed` app serves its run's pages."""

    name: str
    config: Config
    model: ModelInfo
    machines: Mapping[str, Sequence[Machine]]
    weights: StoredWeights
    home: list[Any]
    node: str
    logs: str
    viewed: bool = False

    def deploy(self, sites: Sequence[ReplicaPlacement]) -> tuple[Any, list[Any]]:
        """Blocks until every replica has its resources. Returns handles to the EnvProxy and to each replica."""
        engine, model, timeout = self.config.engine, _slim(self.config, self.model), self.config.faults.sample_timeout
        policies = [_at(site, Policy).bind(engine, model, site, self.weights, self.logs, timeout) for site in sites]
        tasks, placed = self.config.tasks, self._placed()

        def proxy(name: str, options: dict[str, Any], own: Sequence[str], viewed: bool = False, **parts: Any) -> Any:
            deployment = serve.deployment(
                EnvProxy, name=name, ray_actor_options=options | ACTOR_OPTIONS, **DEPLOYMENT_OPTIONS
            )
            machines, size = {task: self.machines[task] for task in own}, self.config.cluster.session_processes
            return deployment.bind(tasks, machines, self.home, self.logs, viewed, pool_size=size, **parts)

        others = [
            proxy(name, actor_options(placement), [task], _policies=())
            for task, names in placed.items()
            if (placement := tasks[task].placement)
            for name in names
        ]
        here = [task for task in self.machines if task not in placed]
        ingress = proxy("EnvProxy", on_node(self.node), here, self.viewed, _policies=policies, others=others)
        _start_serve()
        handle = serve.run(ingress, name=self.name, route_prefix=None)
        return handle, [get_deployment_handle(site.name, self.name) for site in sites]

    def check(self) -> None:
        check_placements({task: self.config.tasks[task] for task in self.machines})

    def sessions(self, ingress: Any, fused: bool = False) -> EnvProxyClient:
        """Once it is deployed."""
        placed = {
            task: [get_deployment_handle(name, self.name) for name in own] for task, own in self._placed().items()
        }
        return EnvProxyClient(ingress, self.config.tasks, fused, placed)

    def _placed(self) -> dict[str, list[str]]:
        """The names of each task's own proxies."""
        names = (f"EnvProxy-{number}" for number in itertools.count(1))
        placements = {task: self.config.tasks[task].placement for task in self.machines}
        return {task: list(itertools.islice(names, one.replicas)) for task, one in placements.items() if one}


def deploy_served(
    name: str, config: Config, model: ModelInfo, sites: Sequence[ReplicaPlacement], lock: Any, logs: str
) -> list[Any]:
    """An app of Policy replicas alone. Blocks until each has its resources, and returns their handles."""

    def replica(site: ReplicaPlacement, others: list[Any]) -> Any:
        settings = ServedSettings(config.engine, config.faults)
        return _at(site, ServedPolicy).bind(settings, _slim(config, model), site, lock, logs, others)

    ingress = replica(sites[0], [replica(site, []) for site in sites[1:]])
    _start_serve()
    serve.run(ingress, name=name, route_prefix=None)
    return [get_deployment_handle(site.name, name) for site in sites]


def _at(site: ReplicaPlacement, policy: type[Policy]) -> Any:
    options = {**(on_node(site.node) if site.node else {}), "num_cpus": CPU_RESERVATION, "num_gpus": site.gpus}
    return serve.deployment(policy, name=site.name, ray_actor_options=options | ACTOR_OPTIONS, **DEPLOYMENT_OPTIONS)


def _slim(config: Config, model: ModelInfo) -> ModelInfo:
    """Serve stores a deployment's arguments, and only the scripted engine needs the tokenizer's megabytes."""
    return model if config.dry_run else replace(model, tokenizer="")


def _start_serve() -> None:
    for attempts_left in reversed(range(5)):
        try:
            serve.start(proxy_location="Disabled")  # nothing here is reached over HTTP
            return
        except ValueError:  # another job is starting it at this moment
            if not attempts_left:
                raise
            time.sleep(1)


def close_environments(name: str, limit: float) -> None:
    """Let the app's environments close and its leases go back."""
    try:
        proxy = (app := serve.status().applications.get(name)) and app.deployments.get("EnvProxy")
        if proxy and proxy.replica_states.get("RUNNING"):
            serve.get_app_handle(name).shut_down.remote().result(timeout_s=limit)
    except (RayError, RayServeException, TimeoutError, KeyError):
        log.warning("the environments of %s were not all closed", name, exc_info=True)


def remove_app(name: str, limit: float) -> None:
    close_environments(name, limit)
    if name in serve.status().applications:
        serve.delete(name)


async def start_janitor(name: str, weights: StoredWeights, limit: float) -> None:
    options = {"name": f"Janitor-{name}", "namespace": NAMESPACE, "lifetime": "detached", "max_concurrency": 2}
    janitor = Janitor.options(**on_node(this_node()), **options).remote((name, weights, limit))  # type: ignore[attr-defined]
    await reply_of("janitor", janitor.ping.remote())


@ray.remote
class Janitor:
    """Detached, like a Serve app. Removes the app once an actor that the driver owns has died, and then exits."""

    def __init__(self, watched: tuple[str, StoredWeights, float] | None = None) -> None:
        if watched:  # a call from the driver would never come, if that died while this process started
            ray.get_runtime_context().current_actor.watch.remote(*watched)

    def watch(self, name: str, weights: StoredWeights, limit: float) -> None:
        try:
            while _alive(weights):
                time.sleep(0.5)
            remove_app(name, limit)
        finally:
            ray.kill(ray.get_runtime_context().current_actor)

    def ping(self) -> None:
        """Answers once the constructor has run."""


def _alive(weights: StoredWeights) -> bool:
    try:
        ray.get(ping(weights.store), timeout=30)
    except ActorDiedError:
        return False
    except RayError:  # slow or unreachable, which is not dead
        pass
    return True
