"""The actor by which a served Policy is found, and which says whose weights it may hold."""

import asyncio
from dataclasses import dataclass

import ray
from ray.exceptions import RayError

from rollmesh.actors import ray_compat
from rollmesh.actors.ray_compat import ActorDiedError
from rollmesh.actors.weight_store import StoredWeights
from rollmesh.types import BASE_VERSION

PREFIX = "PolicyLock-"
BASE_KEY = "the model as it is"
_PING_SECONDS = 2


@dataclass(frozen=True)
class Claim:
    """A wish to sample from the weights that `key` names. A version number means something only within its key.

    It lapses when the `weights` die, as they do with the driver that owns them.
    """

    key: str
    who: str
    weights: StoredWeights

    async def ping(self) -> None:
        """Not in `PolicyLock` itself: jobs of earlier releases unpickle that class, and have no `ray_compat`."""
        await ray_compat.ping(self.weights.store)


@dataclass(frozen=True)
class Offer:
    """`terms` are what a client must share, and `settings` the arguments for that.

    `checkpoint`, `key` and `version` are of the weights that `rollmesh serve` was started with.
    """

    app: str
    replicas: tuple[str, ...]
    gpus: int
    engine: str
    terms: dict[str, str]
    settings: str
    checkpoint: str | None = None
    key: str = BASE_KEY
    version: int = BASE_VERSION


@ray.remote
class PolicyLock:
    """Claims with one key share the Policy. `rollmesh serve` owns this actor, so the name is free when it ends."""

    def __init__(self) -> None:
        self._offer: Offer | None = None
        self._kept: dict[str, StoredWeights] = {}
        self._claims: dict[str, Claim] = {}

    async def keep(self, key: str, weights: StoredWeights) -> None:
        """Weights that are there for any claim with their key, and stand in nobody's way."""
        self._kept[key] = weights

    async def open(self, offer: Offer) -> None:
        self._offer = offer

    async def offer(self) -> Offer | None:
        """None while the Policy is starting."""
        return self._offer

    async def claim(self, ticket: str, claim: Claim) -> list[str]:
        """Who is in the way. With nobody, the claim is granted."""
        if not (others := await self.in_the_way(claim.key)):
            self._claims[ticket] = claim
        return others

    async def in_the_way(self, key: str) -> list[str]:
        await self._forget_dead()
        return [claim.who for claim in self._claims.values() if claim.key != key]

    async def holders(self) -> list[str]:
        await self._forget_dead()
        return [claim.who for claim in self._claims.values()]

    async def source(self, key: str) -> StoredWeights | None:
        await self._forget_dead()
        return self._kept.get(key) or next((claim.weights for claim in self._claims.values() if claim.key == key), None)

    async def _forget_dead(self) -> None:
        async def check(ticket: str, claim: Claim) -> None:
            try:
                async with asyncio.timeout(_PING_SECONDS):
                    await claim.ping()
            except ActorDiedError:
                self._claims.pop(ticket, None)
            except (RayError, TimeoutError):  # busy or unreachable, which is not dead
                pass

        await asyncio.gather(*(check(*claim) for claim in self._claims.items()))
