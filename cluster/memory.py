"""The hardware of a cluster, for the check of a run's memory."""

import ray

from rollmesh.actors import ray_compat
from rollmesh.actors.common import on_node
from rollmesh.cluster.plan import Node, make_plan
from rollmesh.config import Config
from rollmesh.errors import InputError, RunError
from rollmesh.sizing.hardware import Hardware
from rollmesh.sizing.host import this_host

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
    """Its smallest card and GPU host. None while no GPU node is up, or where GPUs are only logical."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray_compat.nodes() if node["Alive"]}
    nodes = {name: resources for name, resources in nodes.items() if resources.get("GPU")}
    ask = ray.remote(num_cpus=0, max_retries=0)(this_host)
    try:
        hosts = ray.get([ask.options(**on_node(name)).remote(visible_only=False) for name in nodes], timeout=_SECONDS)
    except ray.exceptions.RayError:
        return None
    if not (hosts and all(hosts)):
        return None
    # Ray's two amounts follow a container's limit.
    host = min(own.get("memory", 0) + own.get("object_store_memory", 0) for own in nodes.values())
    gpus = max(int(own["GPU"]) for own in nodes.values())
    card = min((found.card for found in hosts), key=lambda card: card.reported)
    return Hardware(card, gpus, len(nodes), round(host))
