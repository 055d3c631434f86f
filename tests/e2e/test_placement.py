"""Environments on other nodes than the driver's, one of which dies."""

import json
import os
from collections import Counter

import pytest

from rollmesh import Env, Observation, Outcome
from rollmesh.store.files import read_lines
from tests.support.commands import DRY, Command, head_variables, ray_scratch, rows_of, summary_of
from tests.support.machine import FakeMachine, interleavings
from tests.support.processes import end_family, family, titled, wait_for
from tests.support.remote import Child

pytestmark = [pytest.mark.slow, pytest.mark.extended]


class Whereabouts(Env):
    async def reset(self, seed):
        import ray

        print("a line from", role := ray.get_runtime_context().get_node_labels().get("name", "head"), flush=True)
        return Observation(role + os.environ.get("CUDA_VISIBLE_DEVICES", ""))

    async def step(self, reply):
        return Outcome(Observation(""), 1.0, done=True)


def enough():
    return os.path.exists(os.environ["ENOUGH"])


def start_nodes(scratch):
    """Returns the address, and each further node's raylet by its name."""
    os.environ.update(head_variables(scratch), RAY_TMPDIR=scratch)
    from ray import cluster_utils

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node)
    added = {name: cluster.add_node(**node, num_gpus=1, labels={"role": "envs", "name": name}) for name in "ab"}
    return cluster.address, {name: one.all_processes["raylet"][0].process.pid for name, one in added.items()}


def test_when_a_node_dies_with_a_lease_the_other_takes_over_and_nothing_stays_behind(tmp_path):
    folder, env = tmp_path / "run", "tests.e2e.test_placement:Whereabouts"

    def places(step):
        episodes = read_lines(folder / f"episodes/train-{step:06d}.jsonl")
        return Counter((one["task"], one["observation"]) for one in episodes if one["task"] != "desk")

    def steps():
        return len(read_lines(folder / "metrics.jsonl"))

    def kill_the_holders_node(work):
        (name,) = (name for name, pid in raylets.items() if work.pid in {one.pid for one in family(pid)})
        end_family(raylets.pop(name))

    with FakeMachine.started(step_seconds=0.02) as machine, ray_scratch() as scratch, Child() as child:
        address, raylets = child.submit(start_nodes, scratch).result()
        placement = {"labels": {"role": "envs"}, "replicas": 2}
        desk = {"env": "tests.support.audit:Witnessed", "max_turns": 2}
        desk["machines"] = [{"name": "vm", "settle": 0.5, "config": {"port": machine.port}}]
        tasks = {
            "near": {"env": env},
            "far": {"env": env, "placement": placement | {"resources": {"GPU": 1}, "collectors": 2}},
            "desk": desk | {"placement": placement | {"resources": {"CPU": 0.3}}},
        }
        settings = [f"tasks.{name}={json.dumps(task)}" for name, task in tasks.items()]
        settings += ["rollout={n: 4, groups: 1}", f"run={{dir: {folder}, steps: 100000}}"]
        settings += ["run.callbacks=[tests.e2e.test_placement:enough]"]
        variables = {"ENOUGH": str(tmp_path / "enough"), "OWNER": "job", "ROLLMESH_LOCK_DIR": str(tmp_path / "locks")}
        with Command("rollmesh", "train", *DRY, *settings, RAY_ADDRESS=address, **variables) as command:
            command.wait_until(lambda: steps() > 1)
            assert places(1) == {("near", "head"): 4, ("far", "a0"): 2, ("far", "b0"): 2}
            machine.trap("step", "job", kill_the_holders_node)
            command.wait_until(lambda: len(raylets) == 1)
            later, ((name, raylet),) = steps() + 3, raylets.items()
            command.wait_until(lambda: steps() >= later)
            assert places(later) == {("near", "head"): 4, ("far", f"{name}0"): 4}
            (tmp_path / "enough").touch()
            assert command.status() == 0
        wait_for(lambda: not [*titled(family(raylet), "ray::Session"), *titled(family(raylet), ":EnvProxy")], 90)
    assert summary_of(folder)["dropped"] == 0 and {row["rollout/episodes"] for row in rows_of(folder)} == {12}
    assert not interleavings(machine.log)
    assert "a line from b" in (folder / "logs/sessions.log").read_text()
