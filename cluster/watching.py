"""Watches the WeightStore and the Policy's replicas. Ray restarts them, and episodes are held until they are back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from rollmesh.actors.common import Process, brief, reply_of
from rollmesh.cluster.collector_client import PING_SECONDS
from rollmesh.cluster.collectors import Collectors
from rollmesh.cluster.plan import free_resources
from rollmesh.driver.run import Run
from rollmesh.errors import CannotHeal, Lost
from rollmesh.utils.shutdown import in_thread
from rollmesh.utils.waiting import reminding

log = logging.getLogger(__name__)

AWAY_SECONDS = 15.0
"""A replica that does not answer for so long has more to wait for than a new process."""


class Watchers:
    """One task for each watched part. `failure` holds the error of the first that gives up."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[object]] = {}
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    def add(self, part: str, watching: Coroutine[Any, Any, object]) -> None:
        self._tasks[part] = asyncio.create_task(watching)
        self._tasks[part].add_done_callback(self._note_failure)

    def stop(self, *parts: str) -> None:
        """Without names, all of them."""
        for part in self._tasks.keys() & (parts or self._tasks):
            self._tasks.pop(part).cancel()

    def _note_failure(self, task: asyncio.Task[object]) -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception) and not self.failure.done():
            self.failure.set_result(error)


async def watch_weights(
    run: Run, store: Any, collector: Collectors, publish_again: Callable[[], Awaitable[None]], limit: float
) -> NoReturn:
    """The store lies on the driver's node, and comes back empty. Its weights are also lost with their workers."""
    process: Process | None = await reply_of("WeightStore", store.process.remote(), max(limit, 120))

    async def same_process() -> bool:
        nonlocal process
        earlier = process
        try:
            process = await reply_of("WeightStore", store.process.remote(), limit if earlier else max(limit, 120))
        except Lost as lost:
            run.restarts.spend(lost)
            process = None
            if earlier:
                await in_thread(earlier.kill)
            return False
        if earlier and process != earlier:
            run.restarts.spend(Lost("the WeightStore died"))
        return process == earlier

    async def is_filled() -> bool:
        with suppress(Lost):
            return await same_process() and await reply_of("WeightStore", store.is_filled.remote(), limit)
        return False

    while True:
        await asyncio.sleep(PING_SECONDS)
        if await is_filled():
            continue
        async with collector.holding():
            while not await is_filled():
                with suppress(Lost):  # a new Learner publishes by itself, and a store that is lost again is seen above
                    if process:
                        await publish_again()
                await asyncio.sleep(PING_SECONDS / 4)


async def watch_replicas(
    run: Run, replicas: Sequence[Any], collector: Collectors, go_on_with: Callable[[list[Any]], None] | None
) -> NoReturn:
    """Colocated replicas come and go with the Learner's workers, so the run cannot `go_on_with` only some of them."""
    while True:
        await asyncio.sleep(PING_SECONDS)
        asking = {asyncio.create_task(_answered(replica.ping.remote)): replica for replica in replicas}
        try:
            if not (await asyncio.wait(asking, timeout=AWAY_SECONDS))[1]:
                continue
            async with collector.holding():
                left = await _await_replicas(run, asking, all_or_none=not go_on_with)
                if left and go_on_with:
                    go_on_with(left)
                    replicas = left
        finally:
            for task in asking:
                task.cancel()


async def _answered(call: Callable[[], Awaitable[Any]]) -> Any:
    """A replica's answer. While there is none to ask, Serve keeps the call waiting."""
    while True:
        try:
            return await call()
        except (RayError, RayServeException) as error:
            log.info("a replica did not answer: %s", brief(error))
            await asyncio.sleep(1)


async def _await_replicas(run: Run, asking: dict[asyncio.Task[Any], Any], all_or_none: bool) -> list[Any]:
    """Returns none if all are back."""

    def away() -> str:
        return " and the ".join(replica.deployment_name for task, replica in asking.items() if not task.done())

    if not all_or_none:  # else it is on a worker's GPU, and is counted if that worker is lost
        run.restarts.spend(Lost(f"the {away()} gave no answer within {AWAY_SECONDS:g} s"))
    limit, clock = run.config.cluster.start_timeout, asyncio.get_running_loop().time
    began = clock()
    with reminding(run.console.say, lambda: f"a replica of the {away()}. The cluster has {free_resources()} free"):
        while (await asyncio.wait(asking, timeout=1))[1]:
            left = [replica for task, replica in asking.items() if task.done()]
            if left and not all_or_none and clock() - began > run.config.faults.patience:
                run.console.warn(f"the {away()} has not come back, so sampling goes on with {len(left)} replica(s)")
                return left
            if clock() - began > limit:
                raise CannotHeal(
                    f"the {away()} did not come back within {limit:g} s (cluster.start_timeout). "
                    f"The cluster has {free_resources()} free"
                )
    return []
