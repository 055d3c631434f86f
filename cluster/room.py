"""Finds room for the Learner's workers after a loss: as many as before, or else as many as fit."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ray.util import placement_group, remove_placement_group

from rollmesh.actors import ray_compat
from rollmesh.cluster.plan import CPU_RESERVATION, Plan, free_resources
from rollmesh.driver.run import Run
from rollmesh.errors import CannotHeal
from rollmesh.utils.shutdown import in_thread
from rollmesh.utils.waiting import reminding

_LOOK_SECONDS = 2


async def await_room(run: Run, plan: Plan, fits: Callable[[Plan], Awaitable[bool]]) -> Plan:
    """An autoscaler starts nodes for the pending reservation. After `faults.patience`, fewer workers will do."""
    limit, began, tried = run.config.cluster.start_timeout, time.monotonic(), set()
    reservation = placement_group([plan.worker_resources] * plan.workers)

    def awaited() -> str:
        return f"room for {plan.workers} Learner worker(s). The cluster has {free_resources()} free"

    try:
        with reminding(run.console.say, awaited):
            while not await in_thread(lambda: reservation.wait(_LOOK_SECONDS)):
                waited = time.monotonic() - began
                smaller = with_fewer_workers(plan, _room(plan)) if waited > run.config.faults.patience else None
                if smaller and smaller not in tried:
                    tried.add(smaller)
                    if await fits(smaller):
                        run.console.warn(f"no room has come for all workers, so it goes on with {smaller.describe()}")
                        return smaller
                if waited > limit:
                    raise CannotHeal(f"within {limit:g} s (cluster.start_timeout), there was no {awaited()}")
    finally:
        remove_placement_group(reservation)
    return plan


def with_fewer_workers(plan: Plan, workers: int) -> Plan | None:
    """Colocated replicas go with the GPUs that they borrowed."""
    if not 0 < workers < plan.workers:
        return None
    if plan.placement != "colocated":
        return replace(plan, workers=workers)
    replicas = min(plan.replicas, workers // plan.tensor_parallel)
    return replace(plan, workers=workers, replicas=replicas) if replicas else None


def _room(plan: Plan) -> int:
    def on_node(free: dict[str, float]) -> int:
        by_cpus = int(round(free.get("CPU", 0) / CPU_RESERVATION, 6))
        return by_cpus if plan.placement == "cpu" else min(by_cpus, int(free.get("GPU", 0)))

    return sum(map(on_node, ray_compat.available_resources_per_node().values()))
