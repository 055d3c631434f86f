"""The checks of `rollmesh doctor` that need Ray. They start no cluster, and no lock in one that runs."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rollmesh.cluster.connect import connected, find_cluster
from rollmesh.config import Config
from rollmesh.doctor.child import Parent, Stage, in_child
from rollmesh.doctor.findings import ClusterLock, Finding, Verdict
from rollmesh.errors import InputError, RunError
from rollmesh.models.info import outline_model
from rollmesh.sizing.check import COUNTING_SECONDS, check_memory
from rollmesh.sizing.hardware import Hardware
from rollmesh.sizing.host import this_host
from rollmesh.sizing.job import Job

if TYPE_CHECKING:
    from rollmesh.cluster.plan import Node

_CLUSTER_SECONDS = 60
_LOCK_SECONDS = 3


async def check_cluster(
    address: str | None, config: Config, gpus: int, machines: Sequence[str]
) -> list[Finding | ClusterLock]:
    """In a child process, since Ray ends a process whose cluster stops answering."""
    address = find_cluster(config.engine.attach) if config.engine.attach else address
    return await in_child("Ray", _check, address, config, gpus, machines)


async def _check(parent: Parent, address: str | None, config: Config, gpus: int, machines: Sequence[str]) -> None:
    if address is None:
        from rollmesh.cluster.plan import Node

        parent.tell(Finding(Verdict.OK, "Ray", "no cluster to join, so a run starts a private one"))
        if config.engine.attach:
            parent.tell(_unserved(config.engine.attach))
        nodes = [Node(os.cpu_count() or 1, gpus)]
        parent.tell(_plan(config, nodes))
        return _check_memory(parent, config, nodes, this_host(config.cluster.local))
    remedy = "Look at `ray status`. With RAY_ADDRESS=local a run starts a private cluster instead."
    parent.begin(Stage("Ray", _CLUSTER_SECONDS + _LOCK_SECONDS * len(machines), remedy))
    logging.disable(logging.INFO)
    with connected(address):
        from rollmesh.cluster.memory import cluster_hardware
        from rollmesh.cluster.plan import cluster_nodes

        nodes = cluster_nodes()
        capacity = f"{sum(node.cpus for node in nodes):g} CPU(s) and {sum(node.gpus for node in nodes)} GPU(s)"
        parent.tell(Finding(Verdict.OK, "Ray", f"a run joins the cluster at {address}, which can have {capacity}"))
        if config.engine.attach:
            parent.tell(_served(config.engine.attach))
        parent.tell(_plan(config, nodes))
        for machine in machines:
            parent.tell(_lock(machine))
        if any(node.gpus for node in nodes):
            _check_memory(parent, config, nodes, cluster_hardware())


def _plan(config: Config, nodes: Sequence["Node"]) -> Finding:
    from rollmesh.cluster.plan import make_plan

    try:
        return Finding(Verdict.OK, "plan", make_plan(config, nodes, training=True).describe())
    except InputError as error:
        remedy = "Change learner.workers, engine.replicas, engine.tensor_parallel or cluster.placement, or add nodes."
        return Finding(Verdict.FAILED, "plan", str(error), remedy)


def _check_memory(parent: Parent, config: Config, nodes: Sequence["Node"], hardware: Hardware | None) -> None:
    from rollmesh.cluster.plan import make_plan

    if config.dry_run or not any(node.gpus for node in nodes):
        return
    remedy = "`rollmesh plan --gpus ...` works it out for the hardware that you name."
    if not hardware:
        return parent.tell(Finding(Verdict.SKIPPED, "memory", "no GPU is up whose memory is known", remedy))
    parent.begin(Stage("memory", COUNTING_SECONDS + 60, remedy))
    try:
        placement = "local" if config.cluster.local else make_plan(config, nodes, training=True).placement
        if placement == "cpu":
            return
        report = check_memory(Job.of(config, outline_model(config.model), placement), hardware)
    except (InputError, RunError) as error:
        return parent.tell(Finding(Verdict.SKIPPED, "memory", str(error)))
    verdict, detail = Verdict.NOTE if report.remedy else Verdict.OK, report.verdict
    if report.hopeless or (config.model.max_context and not (report.fits or hardware.mixed)):
        verdict = Verdict.FAILED
    elif report.remedy and not config.model.max_context:
        detail += " That is for the model's whole context, which episodes seldom reach."
    parent.tell(Finding(verdict, "memory", detail, " ".join(report.remedy.splitlines())))


def _served(name: str) -> Finding:
    import ray

    from rollmesh.actors.machine_lock import NAMESPACE
    from rollmesh.actors.policy_lock import PREFIX

    try:
        lock = ray.get_actor(PREFIX + name, NAMESPACE)
    except ValueError:
        return _unserved(name)
    offer, holders = ray.get([lock.offer.remote(), lock.holders.remote()])
    state = f"{offer.engine}, with {offer.settings or 'the default model'}" if offer else "starting"
    return Finding(Verdict.OK, f"Policy {name}", state + (f"; in use by {', '.join(holders)}" if holders else ""))


def _unserved(name: str) -> Finding:
    remedy = f"Start `rollmesh serve --name {name}`, or set RAY_ADDRESS to its cluster."
    return Finding(Verdict.FAILED, f"Policy {name}", "is not served", remedy)


def _lock(machine: str) -> ClusterLock:
    import ray
    from ray.exceptions import RayError

    from rollmesh.actors.common import this_node
    from rollmesh.actors.machine_lock import NAMESPACE, View, lock_name, stored_state

    trouble = None
    try:
        view = ray.get(ray.get_actor(lock_name(machine), NAMESPACE).view.remote(), timeout=_LOCK_SECONDS)
    except ValueError:  # an idle lock exits
        view = View(stored_state(machine), (), 0)
    except RayError:
        view = View(stored_state(machine), (), 0)
        trouble = "its lock in the cluster does not answer, and the next run to need it replaces it"
    holder = view.state.holder
    if holder and view.state.revoked:
        trouble = view.state.describe()
    elif holder and view.silent > holder.silence / 2:
        trouble = f"its lease was last renewed {view.silent:.0f} s ago, and is revoked at {holder.silence:g} s"
    queue = tuple(waiter.describe() for waiter in view.queue)
    elsewhere = bool(holder and holder.process.node != this_node())
    return ClusterLock(machine, holder and holder.describe(), queue, trouble, elsewhere)
