"""A run's Serve app: deploying it, and removing it even when the driver cannot."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import RayServeException

from rollmesh.actors.common import on_node
from rollmesh.actors.weight_store import StoredWeights
from rollmesh.cluster.plan import CPU_RESERVATION
from rollmesh.config import Config
from rollmesh.config.schema import Machine
from rollmesh.models import ModelInfo
from rollmesh.serve.common import ACTOR_OPTIONS, DEPLOYMENT_OPTIONS
from rollmesh.serve.env_proxy import EnvProxy
from rollmesh.serve.policy import Policy, Site

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class App:
    """`home` is `share_home()`, and `node` the driver's node."""

    name: str
    config: Config
    model: ModelInfo
    machines: Mapping[str, Sequence[Machine]]
    weights: StoredWeights
    home: list[Any]
    node: str
    logs: str

    def deploy(self, sites: Sequence[Site]) -> tuple[Any, list[Any]]:
        """Blocks until every replica has its resources. Returns handles to the EnvProxy and to each replica."""
        # Serve stores a deployment's arguments, and only the scripted engine needs the tokenizer's megabytes.
        model = self.model if self.config.dry_run else replace(self.model, tokenizer="")
        policies, timeout = [], self.config.faults.sample_timeout
        for site in sites:
            options = {**(on_node(site.node) if site.node else {}), "num_cpus": CPU_RESERVATION, "num_gpus": site.gpus}
            options |= ACTOR_OPTIONS
            policy = serve.deployment(Policy, name=site.name, ray_actor_options=options, **DEPLOYMENT_OPTIONS)
            policies.append(policy.bind(self.config.engine, model, site, self.weights, self.logs, timeout))
        proxy = serve.deployment(EnvProxy, ray_actor_options=on_node(self.node) | ACTOR_OPTIONS, **DEPLOYMENT_OPTIONS)
        ingress = proxy.bind(self.config.tasks, self.machines, self.home, self.logs, policies)
        _start_serve()
        handle = serve.run(ingress, name=self.name, route_prefix=None)
        return handle, [serve.get_deployment_handle(site.name, self.name) for site in sites]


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
        if (app := serve.status().applications.get(name)) and app.deployments["EnvProxy"].replica_states.get("RUNNING"):
            serve.get_app_handle(name).shut_down.remote().result(timeout_s=limit)
    except (RayError, RayServeException, TimeoutError, KeyError):
        log.warning("the environments of %s were not all closed", name, exc_info=True)


def remove_app(name: str, limit: float) -> None:
    close_environments(name, limit)
    if name in serve.status().applications:
        serve.delete(name)


@ray.remote
class Janitor:
    """Detached, like a Serve app. Removes the app once an actor that the driver owns has died, and then exits."""

    def watch(self, name: str, weights: StoredWeights, limit: float) -> None:
        try:
            while _alive(weights):
                time.sleep(0.5)
            remove_app(name, limit)
        finally:
            ray.kill(ray.get_runtime_context().current_actor)

    def ping(self) -> None:
        """Answers once `watch`, which was sent first, has been received."""


def _alive(weights: StoredWeights) -> bool:
    try:
        ray.get(weights.store.__ray_ready__.remote(), timeout=30)
    except ActorDiedError:
        return False
    except RayError:  # slow or unreachable, which is not dead
        pass
    return True
