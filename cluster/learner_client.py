"""The Learner as the driver sees it, wherever its workers run.

A new operation is a method of `LearnerWorker` that does it, and a method of `LearnerClient` that calls that one.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from rollmesh.errors import LearnerLost, Lost
from rollmesh.models.weights import Chunk, ShardSink, WeightSink
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.files import MANIFEST
from rollmesh.store.s3.shards import ShardBucket
from rollmesh.types import ForwardResult, Metrics, Sample
from rollmesh.utils.shutdown import in_thread

if TYPE_CHECKING:  # the driver does without torch
    from rollmesh.learner.worker import LearnerWorker

T = TypeVar("T")
_PUBLISH_TRIES = 3


class Transport(Protocol):
    async def call(self, label: str, work: Callable[["LearnerWorker"], T]) -> T:
        """Run `work` on every worker, and return the first one's result. `label` is for traces and errors.

        `work` may be pickled, with all that it refers to.
        """


class LearnerClient:
    """A `Learner`, once it is connected. With `sleep_sampler`, it takes turns at the GPUs with the sampler."""

    _transport: Transport

    def __init__(self, weights: WeightSink, sleep_sampler: Callable[[], Awaitable[None]] | None = None) -> None:
        self._weights, self._sleep_sampler = weights, sleep_sampler
        self._has_gpus = True
        self._turn = asyncio.Lock()  # whoever samples must wait until the GPUs are free
        self._version: int | None = None  # that under which the present weights have been published

    def connect(self, transport: Transport) -> None:
        self._transport, self._has_gpus, self._version = transport, True, None

    async def read(self, samples: Sequence[Sample]) -> list[ForwardResult]:
        return await self._call("read", lambda worker: worker.forward(samples))

    async def update(self, samples: Sequence[Sample], lr: float, seed: int, critic_only: bool = False) -> Metrics:
        self._version = None
        return await self._call("update", lambda worker: worker.update(samples, lr, seed, critic_only))

    async def compare_with_stock(self, samples: Sequence[Sample]) -> None:
        await self._call("compare", lambda worker: worker.compare_with_stock(samples))

    async def publish(self, version: int) -> None:
        async with self._turn:
            await self._take_gpus()
            await self._publish(version)
            self._version = version

    async def publish_again(self) -> None:
        """For a store that has lost them. Weights that have changed since are left to the `publish` that follows."""
        async with self._turn:
            if (version := self._version) is not None:
                had_gpus = self._has_gpus
                await self._take_gpus()
                await self._publish(version)
                if not had_gpus:
                    await self._leave_gpus()

    async def restore(self, chunk: Chunk) -> None:
        self._version = None
        await self._call("restore", lambda worker: worker.restore(chunk))

    async def load(self, checkpoint: Checkpoint, parts: tuple[str, ...]) -> bool:
        self._version, manifest = None, (checkpoint.path / MANIFEST).read_bytes()
        if seen := await self._call("restore", lambda worker: worker.sees(checkpoint, manifest)):
            for name in checkpoint.chunk_names(parts):  # a call each, since every call has a time limit
                await self._call("restore", methodcaller("load", checkpoint, name))
        return seen

    async def start_saving(self, folder: Path, patience: float, bucket: ShardBucket | None = None) -> bool:
        return await self._call("start_saving", lambda worker: worker.writer.start(folder, patience, bucket))

    def check(self) -> None:
        """Raises if the workers are known to be gone."""
        if hasattr(self._transport, "check"):
            self._transport.check()

    async def state(self, part: str) -> AsyncIterator[Chunk]:
        await self._call("open_state", lambda worker: worker.open_state(part))
        while chunk := await self._call("next_state", lambda worker: worker.next_state()):
            yield chunk

    async def offload(self, away: bool) -> None:
        await self._transport.call("offload", lambda worker: worker.offload(away))

    async def release_gpus(self) -> None:
        """Before sampling. The sampler wakes by itself, at its next request."""
        if self._sleep_sampler:
            async with self._turn:
                await self._leave_gpus()

    async def _call(self, label: str, work: Callable[["LearnerWorker"], T]) -> T:
        async with self._turn:
            await self._take_gpus()
            return await self._transport.call(label, work)

    async def _publish(self, version: int) -> None:
        for tries in range(1, _PUBLISH_TRIES + 1):
            try:
                return await self._publish_once(version)
            except Lost as lost:  # the store may have been restarted half way
                if isinstance(lost, LearnerLost) or tries == _PUBLISH_TRIES:
                    raise

    async def _publish_once(self, version: int) -> None:
        weights, ticket = self._weights, uuid.uuid4().hex  # with `self`, the whole client would be pickled
        if not isinstance(weights, ShardSink):
            return await self._transport.call("publish", lambda worker: worker.publish(weights, version))
        await self._transport.call("publish", lambda worker: worker.publish_shard(weights, ticket, version))
        await in_thread(lambda: weights.commit_shards(ticket, version))

    async def _leave_gpus(self) -> None:
        if self._sleep_sampler and self._has_gpus:
            self._has_gpus = False
            await self.offload(away=True)

    async def _take_gpus(self) -> None:
        if self._sleep_sampler and not self._has_gpus:
            await self._sleep_sampler()
            self._has_gpus = True
            await self.offload(away=False)
