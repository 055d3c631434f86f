"""The learner's one worker, on a thread of the calling process."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from rollmesh.errors import InputError
from rollmesh.learner.budget import out_of_memory
from rollmesh.learner.settings import LearnerSettings
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.device import pick_device, pick_dtype
from rollmesh.models.info import ModelInfo

T = TypeVar("T")


class ThreadTransport:
    """A `Transport`. The thread leaves the loop free for episodes that are played ahead, and for a request to stop."""

    _worker: LearnerWorker

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "learner")
        self._exits = ExitStack()

    async def start(self, config: LearnerSettings, model: ModelInfo) -> str:
        await self._run("start", partial(self._start, config, model))
        return self._worker.describe()

    async def call(self, label: str, work: Callable[[LearnerWorker], T]) -> T:
        return await self._run(label, partial(work, self._worker))

    async def stop(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._exits.close))
        self._thread.shutdown()

    async def _run(self, label: str, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except torch.OutOfMemoryError as error:
            raise out_of_memory(f"in {label}") from error

    def _start(self, config: LearnerSettings, model: ModelInfo) -> None:
        device = pick_device(0)
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise InputError("cluster.local=true trains in one process, and this is one of a torch.distributed group")
        if config.engine.deterministic:  # else the threads of a backward pass add to one gradient in any order
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            self._exits.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        bare = config.learner.backend == "fsdp" and pick_dtype(model.dtype, device) == torch.float32
        if not (dist.is_initialized() or (bare and device.type == "cpu")):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            self._exits.callback(dist.destroy_process_group)
        self._worker = LearnerWorker(model, config, device)
        self._exits.callback(delattr, self, "_worker")
