"""Decides where the Policy and the Learner run, and refuses at once what the cluster could never schedule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rollmesh.actors import ray_compat
from rollmesh.config import Config
from rollmesh.errors import InputError, RunError
from rollmesh.serve.policy import ReplicaPlacement

CPU_RESERVATION = 0.1
"""For each replica and worker. They take turns at a node's cores, so a whole CPU each would only keep runs out."""

_MAX_THREADS = 32
_UNBOUNDED_NODES = 1024


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int = 0

    @classmethod
    def of(cls, resources: dict[str, float]) -> "Node":
        return cls(resources.get("CPU", 0), int(resources.get("GPU", 0)))


@dataclass(frozen=True)
class Plan:
    """`placement` is "cpu", "apart" or "colocated". With no learner, `workers` is 0.

    With a served Policy or a server's URL, `replicas` is 0. If `oversubscribed`, Policy and Learner compute on the
    same cores at once.
    """

    placement: str
    workers: int
    replicas: int
    tensor_parallel: int
    cores: int
    oversubscribed: bool = False

    @property
    def learner_threads(self) -> int:
        return self._threads(self.workers)

    @property
    def gpus(self) -> int:
        apart = self.replicas * self.tensor_parallel + self.workers
        return {"cpu": 0, "apart": apart, "colocated": self.workers}[self.placement]

    @property
    def worker_resources(self) -> dict[str, float]:
        return {"CPU": CPU_RESERVATION} | ({} if self.placement == "cpu" else {"GPU": 1})

    def describe(self) -> str:
        counts = {"Policy replica(s)": self.replicas, "Learner worker(s)": self.workers}
        parts = " and ".join(f"{count} {part}" for part, count in counts.items() if count) or "the environments"
        how = ", taking turns" if self.placement == "colocated" else ""
        return f"{parts} on CPUs" if self.placement == "cpu" else f"{parts} on {self.gpus} GPU(s){how}"

    def sites(self, learner_gpus: Sequence[tuple[str, str]] = ()) -> list[ReplicaPlacement]:
        """A site for each replica. Colocated ones need the node and device id of each Learner worker."""
        if not self.replicas:
            return []
        names = [f"Policy-{index}" for index in range(self.replicas)] if self.replicas > 1 else ["Policy"]
        threads, width = self._threads(self.replicas * self.tensor_parallel), self.tensor_parallel
        if self.placement != "colocated":
            gpus = width if self.placement == "apart" else 0
            return [ReplicaPlacement(name, threads, gpus, oversubscribed=self.oversubscribed) for name in names]
        by_node = defaultdict(list)
        for node, device in learner_gpus:
            by_node[node].append(device)
        slots = [
            (node, tuple(devices[start : start + width]))
            for node, devices in by_node.items()
            for start in range(0, len(devices) - width + 1, width)
        ]
        if len(slots) < self.replicas:
            spread = " + ".join(str(len(devices)) for devices in by_node.values())
            raise InputError(f"the Learner's GPUs lie {spread} by node: no room for {self.replicas} x {width} in them")
        return [ReplicaPlacement(name, threads, 0, *slot) for name, slot in zip(names, slots, strict=False)]

    def _threads(self, sharing: int) -> int:
        return max(1, min(_MAX_THREADS, self.cores // sharing))


def make_plan(config: Config, nodes: Sequence[Node], training: bool, served_gpus: int = 0) -> Plan:
    """`served_gpus` are those of the Policy that the run attaches to."""
    workers = config.learner.workers if training and not config.dry_run else 0
    replicas, width = config.engine.replicas, config.engine.tensor_parallel
    if config.engine.attach or config.engine.url:
        replicas = 0
    gpus = 0 if config.dry_run or not workers + replicas else sum(node.gpus for node in nodes)
    usable = [node for node in nodes if node.gpus or not gpus]

    cpus, wanted = sum(node.cpus for node in usable), (workers + replicas) * CPU_RESERVATION
    if wanted > cpus + 1e-9:
        raise InputError(
            f"{replicas} Policy replica(s) and {workers} Learner worker(s) reserve {CPU_RESERVATION} CPU each, "
            f"{wanted:g} in all, and the cluster can have {cpus:g}"
        )
    cores = int(min((node.cpus for node in usable if node.cpus), default=1))
    asked = config.cluster.placement
    if not gpus:
        if asked == "colocated" and not config.dry_run and replicas:
            raise InputError("cluster.placement=colocated shares GPUs, and the cluster can have none")
        oversubscribed = bool(workers and config.rollout.max_staleness)
        return Plan("cpu", workers, replicas, width, cores, oversubscribed=oversubscribed)

    have = f"the cluster can have {gpus} GPU(s), at most {max(node.gpus for node in nodes)} on a node"
    if not replicas:
        if served_gpus + workers > gpus:
            raise InputError(
                f"the Policy {config.engine.attach} holds {served_gpus} GPU(s) and the Learner needs {workers} of its "
                f"own, but {have}. Without engine.attach, the two can take turns"
            )
        return Plan("apart", workers, 0, width, cores)
    sampling = f"{replicas} replica(s) x {width} = {replicas * width} GPU(s)"
    if (room := sum(node.gpus // width for node in nodes)) < replicas:
        raise InputError(f"the Policy needs {sampling}, each replica on one node, but {have}: room for {room}")
    fits_apart = replicas * width + workers <= gpus
    if not workers or (fits_apart and asked != "colocated"):
        return Plan("apart", workers, replicas, width, cores)
    if config.rollout.max_staleness:
        raise InputError(
            f"rollout.max_staleness above 0 samples during the update, so the Policy's {sampling} and the Learner's "
            f"{workers} must lie apart, but {have}"
        )
    if asked != "apart" and replicas * width <= workers <= gpus:
        return Plan("colocated", workers, replicas, width, cores)
    raise InputError(
        f"no placement fits (cluster.placement={asked}), as {have}. Apart, the Policy's {sampling} and the Learner's "
        f"{workers} make {replicas * width + workers}. Colocated, the Policy borrows the Learner's GPUs, so "
        f"learner.workers must be from {replicas * width} to {gpus}"
    )


def free_resources() -> str:
    free = ray_compat.available_resources()
    return f"{free.get('CPU', 0):g} CPU(s) and {free.get('GPU', 0):g} GPU(s)"


def too_slow(parts: str, limit: float) -> RunError:
    return RunError(
        f"the {parts} did not start within {limit:g} s (cluster.start_timeout). The cluster has "
        f"{free_resources()} free; other jobs may hold the rest"
    )


def cluster_nodes() -> list[Node]:
    """The cluster's nodes; with an autoscaler, all that it may start."""
    running = [Node.of(node["Resources"]) for node in ray_compat.nodes() if node["Alive"]]
    possible = [
        Node.of(resources)
        for resources, most in ray_compat.autoscaler_groups()
        for _ in range(_UNBOUNDED_NODES if most < 0 else min(most, _UNBOUNDED_NODES))
    ]
    return max(running, possible, key=lambda nodes: (sum(n.gpus for n in nodes), sum(n.cpus for n in nodes)))
