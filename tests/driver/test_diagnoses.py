"""Each diagnosis, on a run that has its problem. `test_learning.py` has the healthy default run."""

import asyncio
import json

import numpy as np
import pytest
import torch

from rollmesh import Observation, Outcome
from rollmesh.config import load_config
from rollmesh.driver import diagnoses
from rollmesh.errors import Fault
from tests.support.local import LocalMesh, tiny_run
from tests.support.rig import Counter, Rig, configure, first


def outcome(**fields):
    return Outcome(Observation("on"), **{"reward": 1.0, "done": True, **fields})


def named(run):
    """The diagnoses in summary.json, each of which the console must have shown once, with its remedy."""
    found = json.loads((run.run.folder.path / "summary.json").read_text())["diagnoses"]
    assert all(run.output.getvalue().count(f"({one['name']}). {one['remedy']}") == 1 for one in found)
    return [one["name"] for one in found]


@pytest.fixture
def rig(tmp_path):
    return lambda *overrides: Rig(configure(f"run.dir={tmp_path}", "run.steps=4", *overrides))


@pytest.fixture
def mesh(tiny, tmp_path):
    settings = [*tiny_run(tiny, tmp_path), "eval.every=0", "tasks.parity.max_turns=1"]
    return lambda *overrides: LocalMesh(load_config([], [*settings, *overrides]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "overrides", "expected"),
    [
        (outcome(), [], []),
        (outcome(reward=-0.5), [], ["all_rewards_zero"]),  # the final scoring pays 0.5
        (outcome(reward=-0.5), ["run.steps=1"], ["all_rewards_zero"]),
        (outcome(valid=False), [], ["invalid_actions"]),
        (outcome(done=False), [], ["turn_limit"]),
        (outcome(done=False, success=True), [], []),
        (outcome(), ["engine.replies=[a reply that goes on and on]", "rollout.max_tokens=5"], ["cut_replies"]),
        (outcome(), ["engine.replies=[a reply that goes on and on]", "rollout.max_tokens=1"], []),
        (outcome(valid=False), ["rollout.max_tokens=1"], ["invalid_actions", "cut_replies"]),
        (outcome(), ["tasks.walk.max_tokens=1", "tasks.other.env=tests.support.rig:Walk"], []),
    ],
)
async def test_what_episodes_show(rig, step, overrides, expected):
    run = rig(*overrides).trouble("step", step)
    await run.train()
    assert named(run) == expected


async def test_an_agent_that_asks_for_one_token_has_no_cut_replies(rig):
    run = rig("run.steps=1", "tasks.walk.env=rollmesh.envs.maze_agent:play")
    (row,) = await run.train()
    assert row["rollout/cut_replies"] == 1 and "cut_replies" not in named(run)


async def test_a_problem_that_passes_leaves_the_summary(rig):
    run = rig().trouble("step", outcome(valid=False), first(6))
    await run.train()
    assert named(run) == [] and "(invalid_actions)" in run.output.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], []),
        (["tasks.parity.env=tests.support.plugins:ByItem"], ["no_reward_variance"]),
        (["tasks.parity.env=tests.support.plugins:ByItem", "reward.grouping=batch"], []),
        (["tasks.parity.env=tests.support.plugins:ByItem", "reward.normalize=identity"], []),
    ],
)
async def test_groups_that_score_alike(mesh, overrides, expected):
    run = mesh("run.steps=3", *overrides)
    await run.train()
    assert named(run) == expected


@pytest.mark.slow
async def test_entropy_collapse(mesh):
    run = mesh("run.steps=12", "optim.lr=0.05", "algorithm.entropy_coef=-5", "rollout.max_tokens=2")
    await run.train()
    assert "entropy_collapse" in named(run)


async def test_a_sampler_that_drifts_from_the_learner(mesh):
    run = mesh("run.steps=5", "learner.max_logprob_gap.float32=1")
    publish = run.weights.publish

    def drifting(version, chunks):
        scale = np.float32(1.02 if version > 1 else 1)
        publish(version, [{name: array * scale for name, array in chunk.items()} for chunk in chunks])

    run.weights.publish = drifting
    await run.train()
    assert named(run) == ["growing_logprob_gap"]


async def test_a_learner_without_memory(mesh):
    run = mesh()
    run.learner.worker.update = lambda *_: torch.empty(2**50)
    with pytest.raises(RuntimeError):
        await run.train()
    assert named(run) == ["out_of_memory"]


async def test_a_sampler_that_gets_over_a_lack_of_memory(rig):
    run = rig("run.steps=2").trouble("generate", Fault("OutOfMemoryError: CUDA out of memory"), first(1))
    await run.train()
    assert named(run) == ["out_of_memory"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "expected"),
    [("open", ["time_waiting"]), ("reset", ["time_environment"]), ("publish", ["time_publishing"]), ("generate", [])],
)
async def test_where_the_time_goes(rig, monkeypatch, phase, expected):
    monkeypatch.setattr(diagnoses, "MIN_SLOW_SECONDS", 0)
    run, learner = rig("run.steps=1"), Counter()
    run.trouble(phase, lambda: asyncio.sleep(0.5)).trouble("generate", lambda: asyncio.sleep(0.01))
    if phase == "publish":
        learner.publish = lambda version: run.enter("publish")
    await run.train(learner)
    shares = run.summary["time"]
    assert named(run) == expected and 0.5 < max(shares.values()) <= sum(shares.values()) <= 1.001
    assert "time: " in run.output.getvalue()
