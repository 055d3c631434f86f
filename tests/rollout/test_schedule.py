"""What is played when is a pure function of the seed and the step."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.rollout.schedule import Schedule, derive_seed
from tests.support.rig import SETTINGS, configure

ALL = "eval={every: 1, episodes: 1000}"


def schedule(size, *overrides):
    config = configure(*overrides)
    return Schedule(config, dict.fromkeys(config.tasks, size))


def items(specs, task="walk"):
    return [spec.item for spec in specs if spec.task == task]


def trained(plan, steps, task="walk"):
    return [item for step in range(1, steps + 1) for item in items(plan.training(step), task)]


def test_the_schedule_is_frozen_so_that_old_runs_resume():
    assert derive_seed(0, "walk", 1) == 2492397942354116652
    assert trained(schedule(10), 4) == [4, 9, 7, 0]
    assert trained(schedule(None), 2) == [568213308, 896210907]
    assert items(schedule(30).evaluation()) == [2, 28]


@pytest.mark.parametrize("size", [None, 50])
def test_a_step_depends_on_the_seed_and_on_no_earlier_call(size):
    used = schedule(size, "rollout.groups=4")
    trained(used, 20)
    other = schedule(size, "rollout.groups=4", "run.seed=1")
    assert used.training(9) == schedule(size, "rollout.groups=4").training(9)
    assert items(used.training(9)) != items(other.training(9))
    assert used.evaluation() == other.evaluation()
    assert len({spec.seed for step in range(1, 30) for spec in used.training(step)}) == 116


@pytest.mark.slow
@settings(max_examples=25)
@given(size=st.integers(2, 60), groups=st.integers(1, 7), holdout=st.sampled_from([0.01, 0.1, 0.5, 0.99]))
def test_an_epoch_visits_each_row_once_and_no_held_out_row(size, groups, holdout):
    plan = schedule(size, ALL, f"rollout.groups={groups}", f"tasks.walk.holdout={holdout}")
    held = items(plan.evaluation())
    rest = sorted(set(range(size)) - set(held))
    visits = trained(plan, 2 * size)
    assert held and rest and len(held) + len(rest) == size
    assert sorted(visits[: len(rest)]) == sorted(visits[len(rest) : 2 * len(rest)]) == rest


def test_epochs_differ_in_order():
    visits = trained(schedule(20), 36)
    assert visits[:18] != visits[18:]


@pytest.mark.parametrize(("size", "holdout", "held"), [(100, 0.07, 7), (10, 0.11, 2), (2, 0.99, 1)])
def test_the_held_out_share_rounds_up(size, holdout, held):
    assert len(schedule(size, ALL, f"tasks.walk.holdout={holdout}").evaluation()) == held


def test_without_a_size_evaluation_seeds_lie_beyond_all_training_seeds():
    plan = schedule(None)
    assert max(trained(plan, 300)) < 2**30
    assert items(plan.evaluation()) == [2**30, 2**30 + 1]


@pytest.mark.parametrize(("settings", "held"), [("holdout: 0.5", 2), ("config: {split: test}", 20)])
def test_only_a_task_with_rows_of_its_own_is_evaluated_whole(settings, held):
    other = f"tasks.other={{env: 'tests.support.rig:Walk', {settings}}}"
    assert len(schedule(20, ALL, other, "data={train: [walk], eval: [other]}").evaluation()) == held


def test_an_entry_overrides_the_rollout_settings_and_evaluation_is_greedy():
    plan = schedule(None, "data.train=[{task: walk, groups: 3, n: 5, max_tokens: 9, temperature: 0.7}]")
    assert [(spec.n, spec.max_tokens, spec.temperature) for spec in plan.training(1)] == [(5, 9, 0.7)] * 3
    assert [(spec.n, spec.max_tokens, spec.temperature) for spec in plan.evaluation()] == [(1, 9, 0.0)] * 2


@pytest.mark.parametrize(
    ("size", "holdout", "message"), [(5, 1, "no row to train on"), (5, 0, "no held-out row"), (1, 0.5, "no held-out")]
)
def test_a_split_that_leaves_a_side_nothing_is_refused(size, holdout, message):
    with pytest.raises(InputError, match=message):
        schedule(size, ALL, f"tasks.walk.holdout={holdout}").check(training=True)


def test_a_task_that_is_held_out_whole_has_canaries():
    plan = schedule(3, ALL, "tasks.walk.holdout=1")
    plan.check(training=False)
    assert {plan.canary("walk", attempt).item for attempt in (1, 2, 3)} == {0, 1, 2}


def test_more_episodes_an_item_change_neither_items_nor_seeds():
    plain, sampled = (schedule(30, *more).evaluation() for more in ([], ["eval={n: 4, temperature: 0.6}"]))
    assert [replace(spec, n=4, temperature=0.6) for spec in plain] == sampled
    entry = "data.eval=[{task: walk, groups: 1, n: 1, temperature: 0}]"
    assert schedule(30, "eval={n: 4, temperature: 0.6}", entry).evaluation() == plain[:1]


def test_evaluation_can_take_the_training_rows_or_all():
    def rows(side, size=20):
        config = load_config([], [*SETTINGS, ALL, f"eval.rows={side}"], training=False)
        (plan := Schedule(config, {"walk": size})).check(training=False)
        return sorted(items(plan.evaluation()))

    assert rows("train") == sorted(trained(schedule(20), 18))
    assert rows("all") == sorted(rows("train") + rows("held_out")) == list(range(20))
    assert rows("train", None) == list(range(len(rows("held_out", None))))
    with pytest.raises(InputError, match="task walk is no data set"):
        rows("all", None)
