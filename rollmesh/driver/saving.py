"""Saves a run's checkpoints. Workers write them behind the training, to its folder or bucket; else the driver does."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Protocol, runtime_checkable

from rollmesh.driver import recovery
from rollmesh.driver.run import Run
from rollmesh.errors import LearnerLost, RunError
from rollmesh.models.weights import Chunk
from rollmesh.store.checkpoints import Checkpoint, Files
from rollmesh.store.receipts import take_receipts
from rollmesh.store.s3.client import BucketError, shown
from rollmesh.store.s3.shards import ShardBucket
from rollmesh.utils.shutdown import in_thread

POLL_SECONDS = 0.05
BUCKET_POLL_SECONDS = 1.0


class HasState(Protocol):
    async def restore(self, chunk: Chunk) -> None: ...
    def state(self, part: str) -> AsyncIterator[Chunk]: ...


@runtime_checkable
class SharesDisk(Protocol):
    """A learner whose workers may see the driver's files. Where they do not, `load` and `start_saving` return False."""

    async def load(self, checkpoint: Checkpoint, parts: tuple[str, ...]) -> bool: ...
    async def start_saving(self, folder: Path, patience: float, bucket: ShardBucket | None = None) -> bool: ...
    def check(self) -> None: ...


async def restore(learner: HasState, checkpoint: Checkpoint, parts: tuple[str, ...]) -> None:
    if not (isinstance(learner, SharesDisk) and await learner.load(checkpoint, parts)):
        for chunk in (chunk for part in parts for chunk in checkpoint.chunks(part)):
            await learner.restore(chunk)


class Saver:
    """At most one checkpoint is under way. One that workers could not send to the bucket is `owed`."""

    def __init__(self, run: Run) -> None:
        self._run, self._checkpoints = run, run.folder.checkpoints
        self._under_way: tuple[int, asyncio.Task[None]] | None = None
        self.owed, self._workers_send = False, True

    def steps(self) -> list[int]:
        """Those that are saved, or soon will be."""
        return [*self._checkpoints.steps(), *(self._under_way[:1] if self._under_way else ())]

    async def start(self, learner: HasState | None, step: int, weights: str) -> None:
        """Once it returns, the learner's state may change."""
        config, checkpoints = self._run.config, self._checkpoints
        model, adapter = config.model.path if learner else None, config.model.adapter

        async def state(part: str) -> AsyncIterator[Chunk]:
            if learner:
                async for chunk in learner.state(part):
                    yield chunk

        async def complete(writer: SharesDisk, folder: Path, bucket: ShardBucket | None) -> None:
            try:
                files = await self._written(writer, step, folder, bucket)
            except RunError as error:
                if not bucket or isinstance(error, LearnerLost):
                    raise
                self._run.console.warn(f"{error}. From now on, checkpoints go through the driver")
                self.owed, self._workers_send = True, False
                return
            await checkpoints.commit(folder, step, model, files, adapter, weights)
            self._note_saved(step)

        with self._run.folder.span("save", step), ExitStack() as exits:
            await self.finish()
            self.owed = False
            if isinstance(learner, SharesDisk):
                folder = exits.enter_context(checkpoints.begun(step))
                mirror = checkpoints.mirror if self._workers_send else None
                buckets = [mirror.for_shards(checkpoints.path(step))] if mirror else []
                for bucket in None, *buckets:
                    if await learner.start_saving(folder, config.faults.patience, bucket):
                        task = asyncio.create_task(complete(learner, folder, bucket))
                        task.add_done_callback(partial(_close, exits.pop_all()))
                        self._under_way = step, task
                        return
            await checkpoints.save(step, model, state, adapter, weights)
        self._note_saved(step)

    async def finish(self, wait: bool = True) -> None:
        """Raises if the checkpoint under way has failed."""
        if self._under_way and (wait or self._under_way[1].done()):
            (_, task), self._under_way = self._under_way, None
            await task

    async def abandon(self) -> None:
        if self._under_way:
            self._under_way[1].cancel()
            await asyncio.gather(self.finish(), return_exceptions=True)

    async def _written(self, writer: SharesDisk, step: int, folder: Path, bucket: ShardBucket | None) -> Files:
        limit, began = self._run.config.faults.learner_timeout + self._run.config.faults.patience, time.monotonic()
        while True:
            try:
                if bucket:
                    await self._patiently(partial(bucket.fetch_receipts, folder))
                if (files := take_receipts(folder)) is not None:
                    if bucket:
                        await self._patiently(partial(self._check_arrival, bucket, files))
                    return files
            except (RunError, OSError) as error:
                raise self._checkpoints.failure(step, error) from None
            writer.check()
            if time.monotonic() - began > limit:
                late = f"the Learner did not write the checkpoint of step {step} within {limit:g} s"
                raise RunError(late) if bucket else LearnerLost(late)  # its receipts may merely not get through
            await asyncio.sleep(BUCKET_POLL_SECONDS if bucket else POLL_SECONDS)

    async def _patiently(self, ask_bucket: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._run.config.faults.patience
        while True:
            try:
                return await in_thread(ask_bucket)
            except BucketError:
                if time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(BUCKET_POLL_SECONDS)

    def _check_arrival(self, bucket: ShardBucket, files: Files) -> None:
        there = bucket.files()
        for name, (size, _) in files.items():
            if not (stamp := there.get(f"{bucket.folder}/{name}")) or stamp.size != size:
                raise RunError(f"{name} is not in the bucket as its worker wrote it")
        assert self._checkpoints.mirror
        self._checkpoints.mirror.note_sent(there)

    def _note_saved(self, step: int) -> None:
        recovery.prune(self._run)
        self._run.console.say(f"saved {shown(self._checkpoints.path(step))}")


def _close(exits: ExitStack, _done: object) -> None:
    exits.close()
