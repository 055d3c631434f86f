"""The actor that plays the episodes."""

from collections.abc import Mapping, Sequence

import ray

from rollmesh import tracing
from rollmesh.actors.common import log_to
from rollmesh.config import Task
from rollmesh.models import ModelInfo
from rollmesh.rollout.chat import Sampler
from rollmesh.rollout.chat_server import ChatServer
from rollmesh.rollout.collect import Collection, Sessions
from rollmesh.rollout.render import Renderer
from rollmesh.types import Completion, Group, GroupSpec, Request


@ray.remote
class Collector:
    _collection: Collection

    def __init__(self, tasks: Mapping[str, Task], model: ModelInfo, retries: int, logs: str) -> None:
        log_to(logs, "collector")
        self._tasks, self._renderer, self._retries = tasks, Renderer(model), retries

    async def connect(self, sessions: Sessions, sampler: Sampler | ChatServer) -> None:
        """Apart from the constructor, so that this process starts while the Serve app does."""
        self._collection = Collection(self._tasks, sessions, sampler, self._renderer, self._retries)

    async def collect(self, specs: Sequence[GroupSpec], version: int) -> tuple[list[Group], list[tracing.Event]]:
        with tracing.span("batch", version=version, groups=len(specs)):
            groups = await self._collection.collect(specs, version)
        return groups, tracing.drain()

    async def probe(self, request: Request, replicas: int) -> list[Completion]:
        return await self._collection.probe(request, replicas)

    async def ping(self) -> None:
        """Answers unless this process is frozen."""
