"""One Policy for all of a sweep's trials, so that the engine starts once."""

import asyncio
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rollmesh.cluster.plan import Node, Plan, cluster_nodes, make_plan
from rollmesh.cluster.policy_server.deployment import PolicyServer
from rollmesh.cluster.sweep.capacity import fits, free_nodes
from rollmesh.cluster.sweep.results import Trial
from rollmesh.config import Config
from rollmesh.errors import InputError
from rollmesh.models.info import ModelInfo
from rollmesh.utils.console import Console


def common_plan(
    trials: Sequence[Trial], models: Mapping[str, ModelInfo], nodes: Sequence[Node], concurrency: int | None
) -> Plan | None:
    """For the Policy, if the trials would start equal ones, one after the other, and apart from their Learners.

    Only on one node: a run holds its episodes through the loss of a replica's node only if the Policy is its own.
    """

    def policy_of(trial: Trial) -> tuple[object, ...]:
        return models[trial.name], trial.config.engine, trial.config.faults.sample_timeout

    first = trials[0].config
    if len(trials) < 2 or len(nodes) > 1 or any(policy_of(trial) != policy_of(trials[0]) for trial in trials):
        return None
    if first.dry_run or first.engine.attach or any(trial.config.cluster.local for trial in trials):
        return None
    try:
        plans = [make_plan(trial.config, nodes, training=True) for trial in trials]
    except InputError:  # the pool says so, with the trial's name
        return None
    for plan in plans:
        alone = concurrency == 1 or (concurrency is None if plan.placement == "cpu" else 2 * plan.gpus > nodes[0].gpus)
        if not alone or plan.placement == "colocated":
            return None
    return replace(plans[0], workers=0, oversubscribed=any(plan.oversubscribed for plan in plans))


class SharedPolicy:
    """Needs a connected cluster."""

    def __init__(self, config: Config, model: ModelInfo, plan: Plan, logs: Path) -> None:
        self.name = f"sweep-{uuid.uuid4().hex[:8]}"
        self._server = PolicyServer(self.name, config, model, plan, str(logs))
        self._running = False

    def start(self) -> str:
        """Describes the engine."""
        self._running = True
        return asyncio.run(self._server.start(None)).engine

    def stop(self) -> None:
        if self._running:
            self._running = False
            asyncio.run(self._server.stop())


@contextmanager
def shared_policy(
    trials: Sequence[Trial], models: Mapping[str, ModelInfo], concurrency: int | None, logs: Path, console: Console
) -> Iterator[SharedPolicy | None]:
    nodes, first = cluster_nodes(), trials[0]
    plan = common_plan(trials, models, nodes, concurrency)
    # Where other jobs are in the way, it would hold a part of a trial's resources while waiting for the rest.
    if not (plan and fits(make_plan(first.config, nodes, training=True), free_nodes(), [])):
        yield None
        return
    policy = SharedPolicy(first.config, models[first.name], plan, logs)
    console.say(f"starting {plan.describe()}, for all trials")
    try:
        console.say(f"Policy ready: {policy.start()}")
        yield policy
    finally:
        policy.stop()
