"""The Policy: an engine behind Serve, and the client that samples from it."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from rollmesh.actors.common import brief, log_to
from rollmesh.config.schema import EngineConfig
from rollmesh.engines import Engine, create_engine
from rollmesh.engines.runner import EngineRunner, WeightSource
from rollmesh.errors import Fault, SampleTimeout
from rollmesh.models.info import ModelInfo
from rollmesh.serve.aborts import Abortable, AbortingRpc
from rollmesh.serve.common import Batched, keep_replica_on_loopback, streaming
from rollmesh.serve.continuations import Continuation, Conversations, Shortening
from rollmesh.types import Completion, Request
from rollmesh.utils import tracing
from rollmesh.utils.batched_rpc import Answers, BatchedRpc, answer
from rollmesh.utils.process_tuning import use_cores


@dataclass(frozen=True)
class ReplicaPlacement:
    """Where one replica runs. It either reserves `gpus` from Ray, or borrows `devices` of the Learner's on `node`."""

    name: str
    threads: int
    gpus: int = 0
    node: str | None = None
    devices: tuple[str, ...] = ()
    oversubscribed: bool = False


class Policy(Batched):
    """The engine loads in the background, so that a failure to load reaches the driver as a plain error.

    On the Learner's GPUs it loads only for `ready` or for a request, which come while the Learner is away. So a replica
    that Serve restarts during an update takes none of the update's memory.
    """

    def __init__(
        self,
        config: EngineConfig,
        model: ModelInfo,
        site: ReplicaPlacement,
        weights: WeightSource,
        logs: str,
        timeout: float,
    ) -> None:
        self._timeout = timeout
        keep_replica_on_loopback()
        log_to(logs, site.name.lower())
        use_cores(site.threads, site.oversubscribed)
        if not site.gpus:  # torch is imported later
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(site.devices)
        self._runner = EngineRunner(lambda: _create(config, model, site), weights, lazy=bool(site.devices))
        self._sample_or_abort = Abortable(self._sample)
        self._conversations = Conversations()

    async def ready(self) -> str:
        return await self._runner.ready()

    async def handle(self, calls: list[Any]) -> AsyncIterator[Answers]:
        async for answers in answer(calls, self._sample_or_abort):
            yield answers

    async def sleep(self) -> None:
        await self._runner.sleep()

    async def ping(self) -> None:
        """Answers once the replica runs, whether or not its engine does."""

    async def check_health(self) -> None:
        """Serve replaces a replica whose engine has failed or hangs. The new one pulls the weights when it is asked."""
        if self._runner.busy_for() > self._timeout:
            raise Fault(f"the engine has made no progress for {self._timeout:g} s")
        if isinstance(self._runner.failure, Fault):
            raise self._runner.failure

    async def _sample(self, call: Any) -> Completion:
        request = self._conversations.whole(call)
        with tracing.span("sample", prompt_tokens=len(request.prompt), version=request.min_version):
            return await self._runner.sample(request)


class PolicyClient:
    """A `Sampler`. Each replica is a deployment of its own, so that a group can stay where its prefix is.

    A served Policy is told the `key` of the weights with each request.
    """

    def __init__(self, replicas: Sequence[Any], timeout: float, key: str | None = None, first: int = 0) -> None:
        self._replicas, self._timeout, self._key = replicas, timeout, key
        self._placed: dict[int, int] = {}
        self._turn = first

    def for_caller(self, number: int, callers: int) -> "PolicyClient":
        """Each starts its round at another replica, or all would send their groups to the same ones at once."""
        return PolicyClient(self._replicas, self._timeout, self._key, number * len(self._replicas) // callers)

    async def sample(self, request: Request, affinity: int = 0) -> Completion:
        index = self._place(affinity)
        name = self._replicas[index].deployment_name
        try:
            return await self._relays[index].sample(request)
        except TimeoutError:
            raise SampleTimeout(f"{name} gave no reply within {self._timeout:g} s (faults.sample_timeout)") from None
        except Fault:
            await asyncio.sleep(3)  # Serve's next health check takes the failed replica out, and a retry then queues
            raise

    def _place(self, affinity: int) -> int:
        """New groups go round the replicas in turn."""
        if affinity < 0:
            return (-1 - affinity) % len(self._replicas)
        if affinity not in self._placed:
            self._placed[affinity], self._turn = self._turn, (self._turn + 1) % len(self._replicas)
            if len(self._placed) > 100_000:
                del self._placed[next(iter(self._placed))]
        return self._placed[affinity]

    @cached_property
    def _relays(self) -> list[Shortening]:
        rpcs = (AbortingRpc(BatchedRpc(streaming(replica), _lost)) for replica in self._replicas)
        return [Shortening(partial(self._send, rpc)) for rpc in rpcs]

    async def _send(self, rpc: AbortingRpc, call: Request | Continuation) -> Completion:
        return await rpc.call((self._key, call) if self._key else call, self._timeout)


def _create(config: EngineConfig, model: ModelInfo, site: ReplicaPlacement) -> Engine:
    on_gpu = bool(site.gpus or site.devices)
    if on_gpu and config.name != "scripted":
        _leave_threads_to_the_engine()
    return create_engine(config, model, on_gpu, bool(site.devices))


def _leave_threads_to_the_engine() -> None:
    """On a GPU vLLM serves on one thread, since idle ones spin; but not if it finds their number in the environment."""
    import torch

    if torch.cuda.is_available():  # Ray's GPUs may be merely logical
        torch.set_num_threads(int(os.environ.pop("OMP_NUM_THREADS")))


def _lost(error: BaseException) -> Fault:
    return Fault(f"the Policy failed: {brief(error)}")
