"""Checks of one task on one of its machines. The coroutines that take a `Parent` run in a child process."""

import asyncio
import uuid
from dataclasses import dataclass

from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.doctor.child import Parent, Stage
from rollmesh.doctor.findings import ClusterLock, Finding, Verdict
from rollmesh.harness.guard import GuardedEnv, time_limit
from rollmesh.harness.host_lock import HostLock, HostView, MachineBusy
from rollmesh.harness.registry import find_env
from rollmesh.types import Outcome, Transcript, Turn

IDLE_REMEDY = (
    "The scoring pays for doing nothing, or for what an earlier episode left: fix it, or give the machine a `restore` "
    "hook that undoes an episode."
)


@dataclass(frozen=True)
class TaskTrial:
    """`reply` is the one action that is tried, and `wait` the seconds to wait for the machine."""

    name: str
    task: Task
    machine: Machine | None
    reply: str
    wait: float

    @property
    def label(self) -> str:
        return f"task {self.name}" + (f" on machine {self.machine.name}" if self.machine else "")


def describe_machine(name: str, host: HostView, cluster: ClusterLock) -> Finding:
    """A cluster's holder also holds, or waits for, the host's lock; so each of the two views is given whole."""
    parts = [f"held by {host.holder.describe()}" if host.holder else "no holder on this host"]
    if host.queue:
        parts.append(f"waiting on this host: {', '.join(claim.describe() for claim in host.queue)}")
    if cluster.holder:
        parts.append(f"leased in the cluster to {cluster.holder}")
    if cluster.queue:
        parts.append(f"waiting in the cluster: {', '.join(cluster.queue)}")
    if not (host.queue or cluster.queue):
        parts.append("no queue")
    troubles = [cluster.trouble] if cluster.trouble else []
    if host.rest is not None:
        troubles.append(f"its last lease ended unclean, so it rests {host.rest:.0f} s more and is then probed")
    if host.holder and not host.holder.responsive:
        troubles.append(f"its holder is frozen, and a waiter kills it once it is {host.holder.silence:g} s silent")
    verdict = Verdict.NOTE if troubles else Verdict.OK
    return Finding(verdict, f"machine {name}", "; ".join([*parts, *(troubles or ["its locks are healthy"])]))


async def check_endpoints(parent: Parent, trial: TaskTrial) -> None:
    """The environment's own checks, which need no lease."""
    env, config = find_env(trial.task.env), trial.machine.config if trial.machine else trial.task.config
    remedy = f"Check what {trial.task.env}.checks() talks to."
    parent.begin(Stage(f"{trial.label}: endpoints", trial.task.timeouts.step, remedy))
    for what, problem, remedy in await env.checks(config):
        verdict = Verdict.FAILED if problem else Verdict.OK
        parent.tell(Finding(verdict, f"task {trial.name}: {what}", str(problem or ""), str(remedy) if problem else ""))


async def check_episodes(parent: Parent, trial: TaskTrial) -> None:
    """Under one lease: an episode of one step, then one of none. A fault keeps the lease until the process is gone."""
    task, machine = trial.task, trial.machine
    find_env(task.env)
    lock = machine and HostLock(machine, task.timeouts.silence)
    if lock:
        parent.begin(Stage(f"{trial.label}: lease", trial.wait + 1, "Check that ROLLMESH_LOCK_DIR can be written."))
        try:
            dirty = await asyncio.wait_for(lock.acquire(uuid.uuid4().hex, trial.wait), trial.wait + 0.5)
        except (MachineBusy, TimeoutError):
            why = f"the machine was not free within {trial.wait:g} s"
            return parent.tell(Finding(Verdict.SKIPPED, f"{trial.label}: episodes", why, "Raise --wait, or try later."))
        if dirty:
            remedy = "The machine is unfit after an unclean lease: bring it back up, and run this again."
            parent.begin(Stage(f"{trial.label}: probe", task.timeouts.step, remedy))
            await GuardedEnv(task, machine).probe()

    outcomes = await _play(parent, trial, "reset, step, score", [trial.reply])
    taken = "" if outcomes[0].valid else " (an invalid action there; --reply sets another)"
    detail = f"the reply {trial.reply!r}{taken} scored {sum(outcome.reward for outcome in outcomes):g}"
    parent.tell(Finding(Verdict.OK, parent.stage.what, detail))

    outcomes = await _play(parent, trial, "idle episode", [])
    reward, success = sum(outcome.reward for outcome in outcomes), any(outcome.success for outcome in outcomes)
    detail = f"scored {reward:g}" + ", as a success" * success
    if reward > 0 or success:
        parent.tell(Finding(Verdict.FAILED, parent.stage.what, detail, IDLE_REMEDY))
    else:
        parent.tell(Finding(Verdict.NOTE if reward else Verdict.OK, parent.stage.what, detail))
    if lock:
        lock.release(clean=True)


async def _play(parent: Parent, trial: TaskTrial, what: str, replies: list[str]) -> list[Outcome]:
    env, limits = GuardedEnv(trial.task, trial.machine), trial.task.timeouts
    remedy = f"Fix any endpoint that failed above. `rollmesh play --task {trial.name}` lets you try the task by hand."

    def begin(limit: float) -> None:
        parent.begin(Stage(f"{trial.label}: {what}", limit, remedy))

    try:
        begin(time_limit(trial.task, trial.machine, "reset"))
        opening = await env.reset(0)
        begin(limits.step)
        outcomes = [await env.step(reply) for reply in replies]
        begin(limits.finish)
        final = await env.finish()
        if opening.scores_groups:  # for its faults alone: the scores compare episodes, and say nothing of one
            begin(limits.close + limits.finish)
            await env.close()
            await env.score_group(0, [Transcript(tuple(map(Turn, replies, outcomes)), final)] * 2)
    except BaseException:
        begin(limits.close)
        await asyncio.gather(env.close(), return_exceptions=True)  # the first fault is the one to report
        raise
    begin(limits.close)
    await env.close()
    return [*outcomes, final] if final else outcomes
