"""Whether the cluster has the capacity for another trial.

A trial takes its resources piece by piece: a Serve replica here, Train's placement group there. Two trials that each
got half would wait for each other, so one starts only when all of its plan is free and no other trial counts on it.

Tune cannot decide this. It admits a trial by reserving one placement group, and a run has none: its parts would be
scheduled outside the group, and wait for what the group holds. Nor does Tune know of a served Policy that is in use, of
the memory that a driver takes, or of a deadline for waiting.
"""

from collections import Counter
from collections.abc import Sequence

import psutil

from rollmesh.actors import ray_compat
from rollmesh.cluster.plan import CPU_RESERVATION, Node, Plan, cluster_nodes

_DRIVER_BYTES = 2 << 30
"""Roughly what a trial's driver, Collector, EnvProxy and Sessions take on this node, unknown to Ray."""


def fits(plan: Plan, free: Sequence[Node], starting: Sequence[Plan]) -> bool:
    """`starting` are the trials that may not hold all of their resources yet."""
    plans = [plan, *starting]
    if starting and any(map(_wide, plans)):  # single GPUs may land anywhere, and break up a node
        return False
    if _wide(plan) and sum(node.gpus // plan.tensor_parallel for node in free) < plan.replicas:
        return False
    usable = [node for node in free if node.gpus or not plan.gpus]
    slots = sum(int(node.cpus / CPU_RESERVATION + 1e-6) for node in usable)
    parts = sum(plan.replicas + plan.workers for plan in plans)
    return parts <= slots and sum(plan.gpus for plan in plans) <= sum(node.gpus for node in free)


def free_nodes() -> list[Node]:
    """What is free on each node; and, whole, the nodes that an autoscaler may yet start."""
    running = Counter(Node.of(node["Resources"]) for node in ray_compat.nodes() if node["Alive"])
    free = map(Node.of, ray_compat.available_resources_per_node().values())
    return [*free, *(Counter(cluster_nodes()) - running).elements()]


def host_has_memory(trials: int) -> bool:
    return psutil.virtual_memory().available >= trials * _DRIVER_BYTES


def _wide(plan: Plan) -> bool:
    """Whether it needs several GPUs on one node."""
    return plan.placement != "cpu" and plan.tensor_parallel > 1
