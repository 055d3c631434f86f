"""A run's side of a Policy that `rollmesh serve` keeps up."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from rollmesh.actors.common import brief
from rollmesh.actors.machine_lock import NAMESPACE
from rollmesh.actors.policy_lock import PREFIX, Claim, Offer
from rollmesh.actors.ray_compat import ActorDiedError, get_deployment_handle
from rollmesh.config import Config
from rollmesh.engines.sharing import terms_of
from rollmesh.errors import InputError, RunError
from rollmesh.models.info import ModelInfo
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import in_thread

T = TypeVar("T")
_POLL_SECONDS = 1
_LOCK_SECONDS = 120


@dataclass(frozen=True)
class Attachment:
    """`lock` is a handle, and never looked up again: a later Policy of the same name may be another model."""

    name: str
    lock: Any
    offer: Offer

    @classmethod
    async def find(cls, name: str, config: Config, model: ModelInfo, console: Console) -> "Attachment":
        try:
            lock = ray.get_actor(PREFIX + name, NAMESPACE)
        except ValueError:
            actors = (actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))
            names = sorted(actor.removeprefix(PREFIX) for actor in actors if actor.startswith(PREFIX))
            hint = f"it has {', '.join(names)}" if names else f"start one with `rollmesh serve --name {name}`"
            raise InputError(f"engine.attach: the cluster has no Policy named {name}; {hint}") from None
        limit = config.cluster.start_timeout
        if not (offer := await _ask(name, lock.offer.remote())):
            console.say(f"waiting for the Policy {name} to start")
            try:
                async with asyncio.timeout(limit):
                    while not (offer := await _ask(name, lock.offer.remote())):
                        await asyncio.sleep(_POLL_SECONDS)
            except TimeoutError:
                raise RunError(f"the Policy {name} did not start within {limit:g} s (cluster.start_timeout)") from None
        for term, own in terms_of(config, model).items():
            if (served := offer.terms[term]) != own:
                raise InputError(
                    f"engine.attach: the {term} of the Policy {name} is {served}, and here it is {own}. "
                    f"It was started with {offer.settings or 'the default model'}"
                )
        return cls(name, lock, offer)

    async def claim(self, ticket: str, claim: Claim, limit: float, console: Console) -> None:
        """Wait until nobody uses the Policy with other weights. The claim holds until its weights die."""
        if not (others := await _ask(self.name, self.lock.claim.remote(ticket, claim))):
            return
        console.say(f"the Policy {self.name} holds the weights of {others[0]}; waiting up to {limit:g} s for it to end")
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while still := await _ask(self.name, self.lock.claim.remote(ticket, claim)):
                    others = still
                    await asyncio.sleep(_POLL_SECONDS)
                return
        raise RunError(
            f"the Policy {self.name} was not free within {limit:g} s (cluster.start_timeout): "
            f"it holds the weights of {others[0]}"
        )

    async def replicas(self) -> list[Any]:
        app, names = self.offer.app, self.offer.replicas
        return await self.unless_gone(in_thread(lambda: [get_deployment_handle(name, app) for name in names]))

    async def unless_gone(self, work: Awaitable[T]) -> T:
        """Requests to a Policy that was removed only fail or time out, and would be taken for an outage."""
        working = asyncio.ensure_future(work)
        try:
            while True:
                done, _ = await asyncio.wait([working], timeout=_POLL_SECONDS)
                await _ask(self.name, self.lock.offer.remote())
                if done:
                    return working.result()
        finally:
            working.cancel()


async def _ask(name: str, call: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(_LOCK_SECONDS):
            return await call
    except ActorDiedError:
        raise RunError(f"the Policy {name} has gone: its `rollmesh serve` was stopped, or has died") from None
    except (RayError, TimeoutError) as error:
        raise RunError(f"the Policy {name} does not answer: {brief(error)}") from None
