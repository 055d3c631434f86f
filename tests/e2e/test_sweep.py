"""Whole sweeps, on a head with two CPUs and on a private cluster."""

import csv
import json
import os
import shutil
import signal
from contextlib import contextmanager

import pytest

from rollmesh.config import load_config
from rollmesh.store.folder import RunFolder
from tests.support import fixed_rewards
from tests.support.commands import DRY, LOOPBACK, ROOT, Cluster, Command, rows_of, run, summary_of
from tests.support.local import tiny_run
from tests.support.processes import listening, running, titled, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.extended]

HOLD = """
import ray, time
ray.init()
ray.get(ray.util.placement_group([{"CPU": 1.9}]).ready())
print("holding")
time.sleep(400)
"""
ALL_FREE = """
import ray, time
ray.init()
def held():
    free, total = ray.available_resources(), ray.cluster_resources()
    groups = [one for one in ray.util.placement_group_table().values() if one["state"] != "REMOVED"]
    return groups + [name for name in ("CPU", "memory") if free.get(name) != total[name]]
deadline = time.time() + 30
while held():
    assert time.time() < deadline, held()
    time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster().started(jobs=True) as started:
        yield started


def assert_all_free(cluster):
    cluster.wait_until_clean()
    wait_for(lambda: not titled(cluster.processes(), "ImplicitFunc"), 30)  # Tune's actors
    run("python", "-c", ALL_FREE, RAY_ADDRESS=cluster.address, **LOOPBACK)


@contextmanager
def room_for_one(cluster):
    with Command("python", "-c", HOLD, RAY_ADDRESS=cluster.address, **LOOPBACK) as holder:
        holder.wait_to_say("holding")
        yield


def fixed_reward(module, counter, pays, held, after, **task):
    """Arguments for trials of four steps, in which the one that pays `held` hangs after step `after`."""
    counter.write_text("")
    task |= {"env": f"{module}:FixedReward", "config": {"held": held, "counter": str(counter), "after": 2 * after}}
    settings = [*DRY, f"tasks.fixed={json.dumps(task)}", "rollout={n: 2, groups: 1}", "run.steps=4"]
    return [*settings, "--grid", f"tasks.fixed.config.pay={pays}"]


def table_of(folder, *columns):
    rows = csv.DictReader((folder / "results.csv").read_text().splitlines())
    return [tuple(row[column] for column in columns) for row in rows]


def test_three_trials_with_room_for_one_and_one_stopped_early_give_everything_back(cluster, tmp_path):
    work, folder = tmp_path / "work", tmp_path / "sweep"
    shutil.copytree(ROOT / "jobs", work / "jobs")
    shutil.copy(fixed_rewards.__file__, work / "my_envs.py")
    arguments = [*fixed_reward("my_envs", tmp_path / "counter", "0.5,0.1,0.9", 0.1, 2), f"run.dir={folder}"]
    script = ["python", "jobs/sweep.py", *arguments, "--asha", "--grace=2", "--concurrency=3"]
    with room_for_one(cluster), cluster.job("submit", "--working-dir=.", "--", *script, cwd=work) as job:
        assert job.status() == 0
        said = job.output
    assert_all_free(cluster)

    assert table_of(folder, "trial", "train/reward_mean", "steps", "status") == [
        ("trial-002", "0.9", "4", "finished"),
        ("trial-000", "0.5", "4", "finished"),
        ("trial-001", "0.1", "2", "stopped early"),
    ]
    assert said.index("trial-001 stopped early") < said.index("trial-002 started")
    assert "Trial" not in said and "Traceback" not in said
    assert (folder / "trial-001/checkpoints/step-000002").is_dir()
    assert load_config([str(folder / "best.yaml")]).tasks["fixed"].config["pay"] == 0.9


def test_a_killed_sweep_resumes_past_a_failed_trial_and_saves_on_ctrl_c(cluster, tmp_path):
    counter, folder = tmp_path / "counter", tmp_path / "sweep"
    reached = counter.with_suffix(".reached")

    def sweep(pays, held, *options, **variables):
        arguments = fixed_reward(
            "tests.support.fixed_rewards", counter, pays, held, 1, machines=[{"name": "vm", "settle": 0}]
        )
        arguments += [f"run.dir={folder}", "run.save_every=1", *options]
        return Command("rollmesh", "sweep", *arguments, **variables)

    with sweep("0.1,0.5", 0.1, RAY_ADDRESS=cluster.address) as command:
        command.wait_until(reached.exists)
        family = command.family()
        command.process.kill()
        wait_for(lambda: not running(family), 10)
    assert_all_free(cluster)
    assert table_of(folder, "trial", "status") == [("trial-000", "unfinished"), ("trial-001", "waiting")]

    reached.unlink()
    blocked = RunFolder(folder / "trial-001").claimed("train", load_config())
    with blocked, sweep("0.5,0.1,0.9", 0.9) as command:  # in a private cluster
        command.wait_until(reached.exists)
        family = command.family()
        assert listening(family) == {"127.0.0.1"}
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.status() == 1
        assert "the same command goes on" in command.output
        wait_for(lambda: not running(family), 10)
    assert table_of(folder, "trial", "status", "note") == [
        ("trial-000", "finished", ""),
        ("trial-002", "unfinished", ""),
        ("trial-001", "failed", f"run.dir: another command is running in {folder}/trial-001"),
    ]
    assert summary_of(folder / "trial-002")["status"] == "stopped"
    assert "resuming from" in (folder / "logs/trial-000.log").read_text()
    assert [row["step"] for row in rows_of(folder / "trial-000")] == [1, 2, 3, 4]

    with sweep("0.1", 0.9) as command:
        assert command.status() == 0
        assert "best: trial-000" in command.output and "Ray" not in command.output
    with sweep("0.1", 0.9, "--metric=train/rewards_mean") as command:
        assert command.status() == 2
        assert "did you mean train/reward_mean?" in command.output


def test_a_sweep_that_finds_no_room_gives_up_with_status_1(cluster, tmp_path):
    arguments = [*DRY, "engine.replicas=2", "cluster.start_timeout=1", f"run.dir={tmp_path}"]
    with room_for_one(cluster):
        assert "no trial finished" in run("rollmesh", "sweep", *arguments, status=1, RAY_ADDRESS=cluster.address)
    note = "no room for 2 Policy replica(s) on CPUs within 1 s (cluster.start_timeout)"
    assert table_of(tmp_path, "status", "note") == [("failed", note)] * 4
    assert not (tmp_path / "best.yaml").exists()


def test_trials_share_one_policy_and_learn_what_they_would_alone(cluster, tiny, tmp_path):
    settings = [*tiny_run(tiny, tmp_path), "engine.deterministic=true", "run.steps=2"]
    with Command("rollmesh", "sweep", *settings, "--grid=optim.lr=1e-2,1e-3", RAY_ADDRESS=cluster.address) as command:
        assert command.status() == 0 and "1 Policy replica(s) on CPUs, for all trials" in command.output
    assert_all_free(cluster)
    trial = tmp_path / "run/trial-001"
    assert "served as sweep-" in (tmp_path / "run/logs/trial-001.log").read_text()
    assert not load_config([str(trial / "config.yaml")]).engine.attach
    run("rollmesh", "train", *settings, f"run.dir={tmp_path}/alone", RAY_ADDRESS=cluster.address)
    shared, alone = (
        [{key: row[key] for key in row if key.startswith(("train/", "eval/"))} for row in rows_of(folder)]
        for folder in (trial, tmp_path / "alone")
    )
    assert shared == alone and alone[-1]["train/grad_norm"]
