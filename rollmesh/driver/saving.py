"""Saves a run's checkpoints. Workers that see the run folder write them behind the training; else the driver does."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol, runtime_checkable

from rollmesh.driver import recovery
from rollmesh.driver.run import Run
from rollmesh.errors import LearnerLost, RunError
from rollmesh.models.weights import Chunk
from rollmesh.store.checkpoints import Checkpoint, Files
from rollmesh.store.receipts import take_receipts
from rollmesh.store.s3.client import shown

POLL_SECONDS = 0.05


class HasState(Protocol):
    async def restore(self, chunk: Chunk) -> None: ...
    def state(self, part: str) -> AsyncIterator[Chunk]: ...


@runtime_checkable
class SharesDisk(Protocol):
    """A learner whose workers may see the driver's files. Where they do not, `load` and `start_saving` return False."""

    async def load(self, checkpoint: Checkpoint, parts: tuple[str, ...]) -> bool: ...
    async def start_saving(self, folder: Path, patience: float) -> bool: ...
    def check(self) -> None: ...


async def restore(learner: HasState, checkpoint: Checkpoint, parts: tuple[str, ...]) -> None:
    if not (isinstance(learner, SharesDisk) and await learner.load(checkpoint, parts)):
        for chunk in (chunk for part in parts for chunk in checkpoint.chunks(part)):
            await learner.restore(chunk)


class Saver:
    """At most one checkpoint is under way."""

    def __init__(self, run: Run) -> None:
        self._run, self._checkpoints = run, run.folder.checkpoints
        self._under_way: tuple[int, asyncio.Task[None]] | None = None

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

        async def complete(writer: SharesDisk, folder: Path) -> None:
            files = await self._written(writer, step, folder)
            await checkpoints.commit(folder, step, model, files, adapter, weights)
            self._note_saved(step)

        with self._run.folder.span("save", step), ExitStack() as exits:
            await self.finish()
            if isinstance(learner, SharesDisk):
                folder = exits.enter_context(checkpoints.begun(step))
                if await learner.start_saving(folder, config.faults.patience):
                    task, later = asyncio.create_task(complete(learner, folder)), exits.pop_all()
                    task.add_done_callback(lambda _: later.close())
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

    async def _written(self, writer: SharesDisk, step: int, folder: Path) -> Files:
        limit, began = self._run.config.faults.learner_timeout + self._run.config.faults.patience, time.monotonic()
        while True:
            try:
                if (files := take_receipts(folder)) is not None:
                    return files
            except (RunError, OSError) as error:
                raise self._checkpoints.failure(step, error) from None
            writer.check()
            if time.monotonic() - began > limit:
                raise LearnerLost(f"the Learner did not write the checkpoint of step {step} within {limit:g} s")
            await asyncio.sleep(POLL_SECONDS)

    def _note_saved(self, step: int) -> None:
        recovery.prune(self._run)
        self._run.console.say(f"saved {shown(self._checkpoints.path(step))}")
