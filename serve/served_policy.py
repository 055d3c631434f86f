"""The Policy of `rollmesh serve`. Each request names its weights, so no client can be given another's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray

from rollmesh.actors.policy_lock import BASE_KEY
from rollmesh.config.schema import Config, EngineConfig, FaultsConfig
from rollmesh.engines.sharing import BaseWeights
from rollmesh.errors import Fault
from rollmesh.models.info import ModelInfo
from rollmesh.models.weights import Chunk
from rollmesh.serve.continuations import Continuation
from rollmesh.serve.policy import Policy, ReplicaPlacement
from rollmesh.types import BASE_VERSION, Completion, Request

_LOCK_SECONDS = 60


@dataclass(frozen=True)
class ServedSettings:
    """A served Policy's slice of the config."""

    engine: EngineConfig
    faults: FaultsConfig


@dataclass(frozen=True)
class _Claimed:
    """A `WeightSource`, for the weights of one key."""

    key: str
    lock: Any = field(compare=False)
    base: BaseWeights = field(compare=False)

    def latest(self) -> tuple[int, Iterable[Chunk]]:
        if self.key != BASE_KEY:
            if not (weights := ray.get(self.lock.source.remote(self.key), timeout=_LOCK_SECONDS)):
                raise Fault("the command that owns them is not attached")
            version, chunks = weights.latest()
            if version != BASE_VERSION:
                return version, self.base.noting(chunks)
        return BASE_VERSION, self.base.chunks()


class ServedPolicy(Policy):
    """The first replica is the app's ingress, and is handed the others only so that Serve makes them part of it."""

    def __init__(
        self,
        config: ServedSettings | Config,
        model: ModelInfo,
        site: ReplicaPlacement,
        lock: Any,
        logs: str,
        _others: Sequence[Any],
    ) -> None:
        # A frozen tower's features are kept across loads, and the next client's tower may be another.
        model = replace(model, freeze_vision=False)
        base = BaseWeights(model, gpu=bool(site.gpus))
        self._claimed = partial(_Claimed, lock=lock, base=base)
        super().__init__(config.engine, model, site, self._claimed(BASE_KEY), logs, config.faults.sample_timeout)

    async def _sample(self, call: tuple[str, Request | Continuation]) -> Completion:
        key, request = call
        return await self._runner.sample_from(self._claimed(key), self._conversations.whole(request))
