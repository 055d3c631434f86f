"""Named components and per-task figures, from an episode to each reader of the metrics."""

import io
from dataclasses import replace
from unittest.mock import Mock, call

import pytest

from rollmesh.actors.telemetry import Meter
from rollmesh.cluster.sweep.results import LeaderboardRow, Objective, Trial
from rollmesh.config import load_config
from rollmesh.driver.metrics import batch_metrics, eval_metrics, totals
from rollmesh.errors import InputError
from rollmesh.store.folder import RunFolder
from rollmesh.types import Observation, Outcome
from rollmesh.utils.console import Console
from tests.support import scored

AWKWARD = [
    *("episodes", "faults", "dropped", "success_rate", "reward_mean", "pass@1", "pass@x", "step", "reward"),
    *("a/episodes", "reward/dropped", "a/reward/success_rate", "<b>[red]", "two\nlines", "{0}", ""),
]
TASKS = ["math", "openai/gsm8k", "reward", "my/reward", "a/reward/b", "episodes", "a.*("]


def episode(reward, success=False, /, **components):
    return replace(scored.episode([reward]), final=Outcome(Observation(""), success=success, components=components))


def row(step, task, success, /, **components):
    groups = [scored.group(episode(1, success, **components), episode(0, **components), task=task)]
    return {"step": step, **batch_metrics(groups), **eval_metrics(groups)}


def step_lines(*batches):
    console = Console(out := io.StringIO())
    for groups in batches:
        console.step(1, 9, batch_metrics(groups))
    return out.getvalue().splitlines()


def test_a_components_mean_is_over_the_episodes_of_its_task_that_have_it():
    groups = [
        scored.group(episode(1, True, exact=1, form=0.5), episode(0, exact=0), task="a"),
        scored.group(episode(4, exact=7), task="b"),
        scored.group(episode(2, exact=0.5), task="a"),
        scored.group(task="lost"),
    ]
    expected = {"a/reward_mean": 1, "a/success_rate": 1 / 3, "a/reward/exact": 0.5, "a/reward/form": 0.5}
    expected |= {"b/reward_mean": 4, "b/success_rate": 0, "b/reward/exact": 7}
    trained, evaluated = batch_metrics(groups), eval_metrics(groups)
    assert {key.removeprefix("train/"): value for key, value in trained.items() if key.count("/") > 1} == expected
    assert {key: evaluated[f"eval/{key}"] for key in expected} == expected
    summary = totals([{"step": 0, **evaluated}], training=False)["eval"]
    assert [one.get("components") for one in summary.values()] == [{"exact": 0.5, "form": 0.5}, {"exact": 7}, None]


@pytest.mark.parametrize("task", TASKS)
def test_no_name_of_a_component_changes_another_figure(task, tmp_path):
    components = dict.fromkeys(AWKWARD, 50.0)
    rows = [row(1, task, False, **components), row(2, task, True), row(3, task, False, **components)]
    plain = [row(1, task, False), row(2, task, True), row(3, task, False)]
    for training in (True, False):
        summary = totals(rows, training)
        assert summary["eval"][task].pop("components") == components
        assert summary == totals(plain, training)
        assert (summary["episodes"], summary["dropped"], list(summary["eval"])) == (6, 0, [task])
    folder = RunFolder(tmp_path)
    for one in rows:
        folder.record(one["step"], one)
    assert folder.best_step([1, 2, 3]) == 2
    for side in ("train", "eval"):
        assert Objective(f"{side}/*/success_rate").curve(rows) == {1: 0, 2: 0.5, 3: 0}
    leader = LeaderboardRow.of(Trial({}, None, tmp_path), Objective("eval/*/reward_mean"))
    assert (leader.score, leader.note) == (0.5, "")
    meter = Meter("run")
    meter.set = Mock()
    meter.set_latest(rows)
    assert [one for one in meter.set.mock_calls if one.kwargs] == [call("eval_success_rate", 0, task=task)]
    (line,) = step_lines([scored.group(episode(1, **components), task=task)])
    assert line.endswith(f", {len(AWKWARD) - 6} more)  turns 1.0")


def test_a_sweep_can_rank_by_a_component():
    configs = [load_config([], ["eval.every=1"])]
    rows = [row(1, "maze", False, **{"form/tags": 0.25, "exact": 1})]
    for metric in ("eval/maze/reward/form/tags", "eval/*/reward/form/tags", "train/maze/reward/form/*"):
        assert Objective.choose(metric, True, configs).curve(rows) == {1: 0.25}
    with pytest.raises(InputError, match=r"an evaluated task.*maze"):
        Objective.choose("eval/mace/reward/exact", True, configs)


def test_the_only_tasks_components_stand_beside_the_reward():
    groups = [scored.group(episode(1, True, form=0.5, exact=1), task="a")]
    assert step_lines(groups) == ["step 1/9  reward 1.000 (exact 1.000, form 0.500)  success 100%  turns 1.0"]
    Console(out := io.StringIO()).evaluation(0, "a", eval_metrics(groups))
    assert out.getvalue() == "eval a at step 0  episodes 1  reward 1.000 (exact 1.000, form 0.500)  success 100%\n"


def test_each_of_several_tasks_gets_a_line_also_in_a_step_that_holds_only_one():
    maze, sums = scored.group(episode(0), task="maze"), scored.group(episode(1, True, exact=1), task="[b]sums")
    assert step_lines([maze, sums], [maze]) == [
        "step 1/9  reward 0.500  success  50%  turns 1.0",
        "    [b]sums  success 100%  reward 1.000 (exact 1.000)",
        "    maze     reward 0.000",
        "step 1/9  reward 0.000  turns 1.0",
        "    maze  reward 0.000",
    ]


def test_many_tasks_and_long_names_leave_a_step_short():
    lines = step_lines([scored.group(episode(0), task=f"{'long' * 99}-{number:02}") for number in range(50)])
    assert (len(lines), len(set(lines)), lines[-1]) == (10, 10, "    and 42 more in metrics.jsonl")
    assert max(map(len, lines)) < 80
