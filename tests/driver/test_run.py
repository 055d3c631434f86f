"""Outages, evaluation and the summary, through the real loop."""

import asyncio

import pytest

from rollmesh import EnvFault
from rollmesh.errors import Disagreement, Fault, InputError, Interrupted, Outage
from rollmesh.types import Completion
from tests.support.rig import Counter, Rig, configure, first, hang

DOWN = EnvFault("vm-a:5000 refused the connection")


@pytest.fixture
def rig(tmp_path):
    return lambda *overrides: Rig(configure(f"run.dir={tmp_path}", "faults.retries=0", *overrides))


def pick(values, *keys):
    return [values.get(key) for key in keys]


async def test_a_run_leaves_a_row_a_step_and_a_summary(rig):
    run = rig("run.steps=3", "eval.every=2")
    rows = await run.train()
    assert [pick(row, "step", "train/reward_mean", "eval/walk/success_rate") for row in rows] == [
        [0, None, 1],
        [1, 2.5, None],
        [2, 2.5, 1],
        [3, 2.5, 1],
    ]
    keys = "status", "steps", "episodes", "faults", "reward_mean", "success_rate", "diagnoses"
    assert pick(run.summary, *keys) == ["finished", 3, 6, 0, 2.5, 1, []]


async def test_a_dropped_episode_enters_no_mean_and_no_baseline(rig, tmp_path):
    run = rig("rollout.n=3").trouble("finish", DOWN, first(1))
    (row,) = await run.train()
    assert pick(row, "rollout/episodes", "rollout/dropped", "rollout/faults", "train/reward_mean") == [2, 1, 1, 2.5]
    assert (tmp_path / "episodes/train-000001.jsonl").read_text().count('"advantage": 0.0}') == 4


async def test_evaluation_reports_its_drops(rig):
    run = rig("eval={every: 1, episodes: 4}", "faults.retries=1").trouble("reset", DOWN, lambda _, seed: seed == 2**30)
    rows = await run.train()
    keys = (f"eval/walk/{name}" for name in ("episodes", "dropped", "faults", "success_rate"))
    assert pick(rows[0], *keys) == [3, 1, 2, 1]
    assert "eval walk at step 0  episodes 3  reward 2.500  success 100%  faults 2  dropped 1" in run.output.getvalue()
    assert pick(run.summary, "faults", "dropped") == [4, 2]


async def test_an_outage_that_ends_costs_no_episode(rig):
    run = rig("faults.patience=60").trouble("reset", DOWN, first(2))
    (row,) = await run.train()
    assert pick(row, "rollout/episodes", "rollout/dropped", "rollout/faults", "train/reward_mean") == [2, 0, 2, 2.5]
    assert run.seen("reset")[-2:] == run.seen("reset")[:2]
    assert "task walk is back" in run.output.getvalue()


@pytest.mark.parametrize(("phase", "fault"), [("reset", DOWN), ("generate", Fault("the Policy at vm-a:5000 is gone"))])
async def test_an_outage_that_lasts_saves_waits_and_names_the_endpoint(rig, phase, fault):
    run = rig("run.steps=5", "faults.patience=0.1")
    checkpoints_when_waiting = []

    def after_step_one(*_):
        checkpoints_when_waiting[:] = run.run.folder.checkpoints.steps()
        return bool(run.run.folder.rows)

    with pytest.raises(Outage, match=r"task walk did not recover within 0\.1 s: .*vm-a:5000"):
        await run.trouble(phase, fault, after_step_one).train(Counter())
    assert checkpoints_when_waiting == [1]
    assert [row["step"] for row in run.rows] == [1]
    assert pick(run.summary, "status", "episodes", "faults", "dropped", "reward_mean") == ["failed", 2, 2, 2, 2.5]
    assert run.summary["diagnoses"][0]["name"] == "outage"


async def test_one_task_in_an_outage_is_not_hidden_by_another(rig):
    run = rig("tasks.other={env: 'tests.support.rig:Walk', reply_prefix: x}")
    with pytest.raises(Outage, match="task other"):
        await run.trouble("step", DOWN, lambda _, reply: reply == "xgo").train()


async def test_a_broken_item_is_dropped_and_the_run_goes_on(rig):
    run = rig("run.steps=2", "faults.patience=60")
    broken = run.run.schedule.training(1)[0].item
    rows = await run.trouble("reset", DOWN, lambda _, seed: seed == broken).train(Counter())
    keys = "rollout/episodes", "rollout/dropped", "train/reward_mean"
    assert [pick(row, *keys) for row in rows] == [[0, 2, None], [2, 0, 2.5]]


async def test_weights_of_another_version_stop_the_run(rig):
    run = rig("run.steps=2").trouble("generate", Completion((5,), (-1.0,), version=0))
    with pytest.raises(Disagreement, match="version 0 in place of 1"):
        await run.train(Counter())
    assert run.summary["diagnoses"][0]["name"] == "disagreement"


async def test_first_observations_that_all_overflow_are_bad_input(rig):
    with pytest.raises(InputError, match="first prompt of task walk fills the model's whole context"):
        await rig("model.max_context=23").train()


async def test_a_stop_cuts_collection_short_and_saves(rig):
    run = rig("run.steps=5")

    async def ask_and_hang():
        run.run.stopper.ask()
        await hang()

    with pytest.raises(Interrupted):
        await run.trouble("step", ask_and_hang, lambda count, _: count > 4).train(Counter())
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    assert (run.summary["status"], run.run.folder.checkpoints.steps()) == ("stopped", [1])
    assert len(run.seen("close")) == len(run.seen("reset")) == 4
