"""Deploys a Policy that belongs to no run on the connected cluster, and takes it down again."""

import asyncio
import logging
import uuid
from dataclasses import replace
from typing import Any

import ray

from rollmesh.actors.common import on_node, reply_of, this_node
from rollmesh.actors.machine_lock import NAMESPACE
from rollmesh.actors.policy_lock import PREFIX, Offer, PolicyLock
from rollmesh.actors.ray_compat import available_resources_per_node
from rollmesh.actors.weight_store import StoredWeights, WeightStore
from rollmesh.cluster.plan import CPU_RESERVATION, Plan, too_slow
from rollmesh.cluster.serve_app import deploy_served, remove_app, start_janitor
from rollmesh.config import Config
from rollmesh.engines.sharing import settings_of, terms_of
from rollmesh.errors import InputError
from rollmesh.models.info import ModelInfo
from rollmesh.serve.policy import PolicyClient, ReplicaPlacement
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.s3.client import shown
from rollmesh.types import Request
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import in_thread

log = logging.getLogger(__name__)
_REMOVE_SECONDS = 30
_LOCK_SECONDS = 120


class PolicyServer:
    """Once it has started, `client` samples from the weights that it was started with."""

    client: PolicyClient
    _key: str

    def __init__(self, name: str, config: Config, model: ModelInfo, plan: Plan, logs: str) -> None:
        self._config, self._model, self._plan, self._logs = config, model, plan, logs
        self._app = f"rollmesh-serve-{name}-{uuid.uuid4().hex[:6]}"
        here = on_node(this_node())
        try:
            self._lock = PolicyLock.options(name=PREFIX + name, namespace=NAMESPACE, **here).remote()  # type: ignore[attr-defined]
        except ValueError:
            raise InputError(f"a Policy named {name} is already served on this cluster; give another --name") from None
        self._weights = StoredWeights(WeightStore.options(**here).remote())  # type: ignore[attr-defined]

    async def start(self, checkpoint: Checkpoint | None) -> Offer:
        limit = self._config.cluster.start_timeout
        try:
            async with asyncio.timeout(limit):
                return await self._start(checkpoint)
        except TimeoutError:
            raise too_slow("Policy", limit) from None

    async def in_the_way(self) -> list[str]:
        """The commands that use it with other weights than `client`'s."""
        return await reply_of("Policy's lock", self._lock.in_the_way.remote(self._key), _LOCK_SECONDS)

    async def report(self, console: Console) -> None:
        """Say who comes and goes, for as long as the Policy is served."""
        known: list[str] = []
        while True:
            holders = await reply_of("Policy's lock", self._lock.holders.remote(), _LOCK_SECONDS)
            for who in dict.fromkeys([*known, *holders]):
                if (who in holders) != (who in known):
                    console.say(f"{who} has {'attached' if who in holders else 'left'}")
            known = holders
            await asyncio.sleep(1)

    async def stop(self) -> None:
        """The janitor does what is left once this driver has ended."""
        ray.kill(self._lock)
        try:
            await asyncio.wait_for(in_thread(lambda: remove_app(self._app, 0)), _REMOVE_SECONDS)
        except Exception:
            log.warning("while stopping", exc_info=True)

    async def _start(self, checkpoint: Checkpoint | None) -> Offer:
        config, model, sites = self._config, self._model, self._sites()
        terms = terms_of(config, model)  # of the files that are about to be loaded
        await start_janitor(self._app, self._weights, 0)
        replicas: list[Any] = await in_thread(
            lambda: deploy_served(self._app, config, model, sites, self._lock, self._logs)
        )
        engines = await asyncio.gather(*(reply_of("Policy", replica.ready.remote()) for replica in replicas))
        names, gpus = tuple(site.name for site in sites), sum(site.gpus for site in sites)
        offer = Offer(self._app, names, gpus, engines[0], terms, settings_of(config))
        if checkpoint:
            key = await in_thread(lambda: self._weights.publish_checkpoint(checkpoint))
            await reply_of("Policy's lock", self._lock.keep.remote(key, self._weights))
            # One token from each replica loads the weights now, and shows that they fit.
            client, request = PolicyClient(replicas, config.faults.sample_timeout, key), Request((0,), 1, 0.0, 0)
            await asyncio.gather(*(client.sample(request, affinity=-1 - index) for index in range(len(replicas))))
            offer = replace(offer, checkpoint=shown(checkpoint.path), key=key, version=checkpoint.step)
        self.client, self._key = PolicyClient(replicas, config.faults.sample_timeout, offer.key), offer.key
        await reply_of("Policy's lock", self._lock.open.remote(offer))
        return offer

    def _sites(self) -> list[ReplicaPlacement]:
        """On the node where the command was given, if all replicas have room there now."""
        sites = self._plan.sites()
        free = available_resources_per_node().get(this_node(), {})
        gpus, cpus = sum(site.gpus for site in sites), len(sites) * CPU_RESERVATION
        fits = gpus <= free.get("GPU", 0) and cpus <= free.get("CPU", 0)
        return [replace(site, node=this_node()) for site in sites] if fits else sites
