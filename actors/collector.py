"""The actor that plays the episodes."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Mapping, Sequence

import ray

from rollmesh.actors.common import log_to
from rollmesh.actors.telemetry import Meter, keep_reporting
from rollmesh.config import Task
from rollmesh.models.info import ModelInfo
from rollmesh.rollout.chat import Sampler
from rollmesh.rollout.collect import Collection, Sessions
from rollmesh.rollout.openai_client import OpenAIClient
from rollmesh.rollout.patient_sampler import PatientSampler
from rollmesh.rollout.render import Renderer
from rollmesh.types import Completion, Entry, Group, GroupSpec, OpenGroup, Request, Written
from rollmesh.utils import tracing
from rollmesh.utils.process_tuning import collect_rarely

GATHER_SECONDS = 0.02
"""An episode that has ended waits so long for others, to travel to the driver with them."""


class _Counting:
    """A `Sampler`. Counted here, a served Policy's work goes to the run that asked for it."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.asking = self.tokens = 0

    async def sample(self, request: Request, affinity: int = 0) -> Completion:
        self.asking += 1
        try:
            completion = await self._sampler.sample(request, affinity)
        finally:
            self.asking -= 1
        self.tokens += len(completion.ids)
        return completion


@ray.remote
class Collector:
    _collection: Collection

    def __init__(self, tasks: Mapping[str, Task], model: ModelInfo, retries: int, logs: str, app: str) -> None:
        log_to(logs, "collector")
        collect_rarely()
        self._tasks, self._renderer, self._retries = tasks, Renderer(model), retries
        self._meter = Meter(app)
        self._counting: _Counting | None = None
        self._patient: PatientSampler | None = None
        self._numbers = itertools.count()
        self._unconfirmed: dict[int, asyncio.Future[None]] = {}

    async def connect(self, sessions: Sessions, sampler: Sampler | OpenAIClient) -> None:
        """Apart from the constructor, so that this process starts while the Serve app does."""
        if not isinstance(sampler, OpenAIClient):
            self._patient = PatientSampler(sampler)
            sampler = self._counting = _Counting(self._patient)
        self._collection = Collection(self._tasks, sessions, sampler, self._renderer, self._retries)
        self._reporting = keep_reporting(self._report)

    async def collect(self, specs: Sequence[GroupSpec], version: int) -> tuple[list[Group], list[tracing.Event]]:
        with tracing.span("batch", version=version, groups=len(specs)):
            groups = await self._collection.collect(specs, version)
        return groups, tracing.drain()

    async def play(
        self, groups: Sequence[OpenGroup], version: int
    ) -> AsyncIterator[tuple[int, list[tuple[int, Entry]], list[tracing.Event]]]:
        """Yields numbered parcels of entries, each with the place of its group. Every parcel must be `confirm`ed."""
        entries: list[tuple[int, Entry]] = []
        news, parcels = asyncio.Event(), [self._new_parcel()]

        def report(place: int, entry: Entry) -> Written:
            entries.append((place, entry))
            news.set()
            return self._unconfirmed.get(parcels[-1])

        async def play_all() -> None:
            with tracing.span("batch", version=version, groups=len(groups)):
                await self._collection.play(groups, version, report)

        playing = asyncio.create_task(play_all())
        playing.add_done_callback(lambda _: news.set())
        try:
            while entries or not playing.done():
                await news.wait()
                await asyncio.wait([playing], timeout=GATHER_SECONDS)
                news.clear()
                taken, entries = entries, []
                parcels.append(self._new_parcel())
                yield parcels[-2], taken, tracing.drain()
            playing.result()
            await asyncio.gather(*filter(None, map(self._unconfirmed.get, parcels[:-1])))
        finally:
            playing.cancel()
            for number in parcels:
                await self.confirm(number)

    async def confirm(self, parcel: int) -> None:
        """Its episodes are on disk, so others may take their slots."""
        if (written := self._unconfirmed.pop(parcel, None)) and not written.done():
            written.set_result(None)

    async def hold(self, held: bool) -> None:
        if self._patient:
            self._patient.hold(held)

    async def switch(self, sampler: Sampler) -> None:
        if self._patient:
            self._patient.switch(sampler)

    async def probe(self, request: Request, replicas: int) -> list[Completion]:
        return await self._collection.probe(request, replicas)

    async def ping(self) -> None:
        """Answers unless this process is frozen."""

    def _new_parcel(self) -> int:
        number = next(self._numbers)
        self._unconfirmed[number] = asyncio.get_running_loop().create_future()
        return number

    def _report(self) -> None:
        self._meter.set("queue_depth", self._collection.waiting, queue="slot")
        while self._collection.faulted:
            task, count = self._collection.faulted.popitem()
            self._meter.add("faults", count, task=task)
        if counting := self._counting:
            self._meter.set("queue_depth", counting.asking, queue="policy")
            self._meter.add("sampled_tokens", counting.tokens)
            counting.tokens = 0
