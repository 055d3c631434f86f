"""Where the environments and Collectors of a task with a `placement` run."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollmesh.actors import ray_compat
from rollmesh.actors.common import on_node, this_node
from rollmesh.config import Task
from rollmesh.config.schema import Placement
from rollmesh.errors import InputError


def actor_options(placement: Placement) -> dict[str, Any]:
    """For each of its EnvProxies. The Sessions of one join it on its node, and reserve nothing more."""
    others = dict(placement.resources)
    options = {"num_cpus": others.pop("CPU", 0), "num_gpus": others.pop("GPU", 0), "resources": others}
    if "memory" in others:
        options["memory"] = others.pop("memory")
    return options | ({"label_selector": dict(placement.labels)} if placement.labels else {})


def collector_options(placement: Placement | None, index: int) -> dict[str, Any]:
    """Collectors go round the nodes that fit. They reserve no CPU, and never wait for a node: any other will do."""
    if not placement:
        return on_node(this_node())
    nodes = _labelled(_living_nodes(), placement)
    fitting = sorted(node["NodeID"] for node in nodes if _room([node["Resources"]], placement))
    if not fitting:
        return on_node(this_node())
    strategy = NodeAffinitySchedulingStrategy(fitting[index % len(fitting)], soft=True)
    return {"num_cpus": 0, "memory": 1, "scheduling_strategy": strategy}  # with no byte, Ray picks a node at random


def check_placements(tasks: Mapping[str, Task]) -> None:
    """Refuse what the cluster could never schedule. An autoscaler does not tell the labels of its future nodes."""
    placed = {name: task.placement for name, task in tasks.items() if task.placement}
    if not placed:
        return
    nodes, groups = _living_nodes(), ray_compat.autoscaler_groups()
    for name, placement in placed.items():
        running = [node["Resources"] for node in _labelled(nodes, placement)]
        to_come = any(most and _room([resources], placement) for resources, most in groups)
        if not to_come and (room := _room(running, placement)) < placement.replicas:
            raise InputError(
                f"tasks.{name}.placement asks for {placement.replicas} replica(s), and the cluster has room for "
                f"{room}: {len(running)} of its {len(nodes)} node(s) have the labels {placement.labels}, and each "
                f"replica reserves {placement.resources or 'nothing'}. With null, the task runs on this node"
            )


def _living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray_compat.nodes() if node["Alive"]]


def _labelled(nodes: Sequence[dict[str, Any]], placement: Placement) -> list[dict[str, Any]]:
    return [node for node in nodes if placement.labels.items() <= node["Labels"].items()]


def _room(nodes: Sequence[Mapping[str, float]], placement: Placement) -> int:
    def on(node: Mapping[str, float]) -> int:
        fitting = (int(node.get(name, 0) / amount + 1e-9) for name, amount in placement.resources.items())
        return min(fitting, default=placement.replicas)

    return sum(map(on, nodes))
