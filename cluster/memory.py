"""The hardware of a cluster, for the check of a run's memory."""

import ray

from rollmesh.actors import ray_compat
from rollmesh.actors.common import on_node
from rollmesh.cluster.plan import Node, make_plan
from rollmesh.config import Config
from rollmesh.errors import InputError, RunError
from rollmesh.sizing.hardware import Hardware
from rollmesh.sizing.host import cards_here

_SECONDS = 30


def placement_on(config: Config, hardware: Hardware) -> str:
    """As a run would be placed there."""
    if config.cluster.local:
        return "local"
    try:
        return make_plan(config, [Node(64, hardware.gpus)] * hardware.nodes, training=True).placement
    except InputError as error:
        raise RunError(f"it does not fit: {error}") from None


def cluster_hardware() -> Hardware | None:
    """By its smallest card and GPU host. None while no GPU node is up, or where GPUs are only logical."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray_compat.nodes() if node["Alive"]}
    nodes = {name: resources for name, resources in nodes.items() if resources.get("GPU")}
    ask = ray.remote(num_cpus=0, max_retries=0)(cards_here)
    try:
        listed = ray.get([ask.options(**on_node(name)).remote(visible_only=False) for name in nodes], timeout=_SECONDS)
    except ray.exceptions.RayError:
        return None
    # Where Ray has only some of a node's cards, they are taken to be the largest.
    cards = [
        sorted(found, key=lambda card: -card.reported)[: int(own["GPU"])]
        for found, own in zip(listed, nodes.values(), strict=True)
    ]
    # Ray's two amounts follow a container's limit.
    host = min((own.get("memory", 0) + own.get("object_store_memory", 0) for own in nodes.values()), default=0)
    return Hardware.of_nodes(cards, round(host))
