"""The Learner's workers as a Ray Train run that takes commands."""

import asyncio
import itertools
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.util import get_current_placement_group, remove_placement_group

from rollmesh.actors.common import brief, on_node, reply_of, this_node
from rollmesh.actors.learner_link import Command, LearnerLink, WorkerStarted
from rollmesh.actors.ray_compat import (
    Backend,
    BackendConfig,
    DataParallelTrainer,
    has_api_server,
    without_cleaner,
    without_datasets,
)
from rollmesh.cluster.plan import Plan
from rollmesh.errors import LearnerLost, Lost
from rollmesh.learner.settings import LearnerSettings
from rollmesh.models.info import ModelInfo
from rollmesh.utils import tracing
from rollmesh.utils.functions import Shipment
from rollmesh.utils.process_tuning import importing, use_cores
from rollmesh.utils.shutdown import in_thread
from rollmesh.utils.waiting import unless_failed

if TYPE_CHECKING:
    from rollmesh.learner.worker import LearnerWorker

T = TypeVar("T")

# On CPUs, malloc would return each micro-batch's activations to the kernel, and faulting them in again takes a seventh
# of an update. So it keeps what is under 32 MiB, and uses huge pages, which only its main arena can.
_TUNABLES = "hugetlb=1", "arena_max=1", f"mmap_threshold={2**25}", f"trim_threshold={2**32}"
_MALLOC = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{one}" for one in _TUNABLES))}


class _OwnGroupBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


class _OwnGroup(BackendConfig):
    """The workers make their process group themselves: that of `TorchTrainer` would listen on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _OwnGroupBackend


class RayTransport:
    """A `Transport`. Starts at once; `started` waits for it. `lost` is done once the workers have ended."""

    def __init__(
        self,
        name: str,
        config: LearnerSettings,
        model: ModelInfo,
        plan: Plan,
        logs: str,
        scratch: str,
        replacing: bool = False,
    ) -> None:
        self._timeout = config.faults.learner_timeout
        self._numbers = itertools.count(1)
        options = {"name": f"{name}-LearnerLink", **on_node(this_node())}
        self._link = LearnerLink.options(**options).remote(plan.workers)  # type: ignore[attr-defined]
        on_gpus = plan.placement != "cpu"
        resources = plan.worker_resources
        threads, link = plan.learner_threads, self._link
        shipment = Shipment.of([config.algorithm.loss])

        def learner() -> None:
            link.note_reservation.remote(get_current_placement_group())
            use_cores(threads, plan.oversubscribed)
            with importing():  # here, or Train's controller would import torch before any worker can start
                from rollmesh.cluster.learner_worker import serve_commands
            shipment.unpack()
            serve_commands(config, model, threads, link, logs)

        trainer = DataParallelTrainer(
            learner,
            backend_config=_OwnGroup(),
            scaling_config=ScalingConfig(num_workers=plan.workers, use_gpu=on_gpus, resources_per_worker=resources),
            run_config=RunConfig(
                name=name,
                # Workers that Train restarted would have lost their state without a word. And it would wait for room
                # for ever, where fewer workers may do.
                failure_config=FailureConfig(
                    max_preemption_failures=0, controller_failure_limit=0 if replacing else -1
                ),
                storage_path=f"{scratch}/rollmesh",
                worker_runtime_env={} if on_gpus else {"env_vars": _MALLOC},
            ),
        )
        without_datasets(trainer)
        if not has_api_server():
            without_cleaner(trainer)
        self._reservation = self._link.reservation.remote().future()
        self.lost = in_thread(lambda: _fit(trainer))

    async def started(self) -> list[WorkerStarted]:
        return await self._ask(0, None, limit=None)  # starting has the mesh's deadline

    async def call(self, label: str, work: Callable[["LearnerWorker"], T]) -> T:
        replies = await self._ask(next(self._numbers), Command(label, ray.put(work)), self._timeout)
        return await self._reply(replies[0].result, self._timeout)

    def check(self) -> None:
        """Raises if the workers are gone."""
        if self.lost.done():
            raise self.lost.result()

    async def stop(self, wait: float) -> None:
        """Workers that are still busy or unscheduled after `wait` seconds end with the driver."""
        ray.kill(self._link)
        await asyncio.wait([self.lost], timeout=wait)

    def abandon(self) -> None:
        """End the workers at once, hung ones too, and free what they hold."""
        if self._reservation.done() and not self._reservation.exception():
            remove_placement_group(self._reservation.result())
        ray.kill(self._link)

    async def _ask(self, number: int, command: Command | None, limit: float | None) -> list[Any]:
        self.check()
        replies, events = await self._reply(self._link.ask.remote(number, command), limit)
        tracing.adopt(events)
        if isinstance(replies[0], Exception):
            raise replies[0]
        return replies

    async def _reply(self, call: Awaitable[Any], limit: float | None) -> Any:
        try:
            return await unless_failed(reply_of("Learner", call, limit), self.lost)
        except Lost as lost:
            raise LearnerLost(str(lost)) from lost.__cause__


def _fit(trainer: Any) -> Exception:
    """Returns why the workers have ended."""
    try:
        trainer.fit()
    except Exception as error:
        cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
        cause = getattr(cause, "health_check_failure", cause)  # which says why, such as a lack of memory
        lost = LearnerLost(f"a Learner worker died: {brief(cause)}")
        lost.__cause__ = error
        return lost
    return LearnerLost("a Learner worker died: it ended")
