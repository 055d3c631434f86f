"""What a sweep tries, how it ranks, what it resumes and when it has room: all without a cluster."""

import csv
import math
import statistics

import pytest

from rollmesh.cluster.plan import Node, Plan
from rollmesh.cluster.sweep.capacity import fits
from rollmesh.cluster.sweep.folder import SweepFolder
from rollmesh.cluster.sweep.results import LeaderboardRow, Objective, TrialStatus, as_csv, rank
from rollmesh.cluster.sweep.shared_policy import common_plan
from rollmesh.cluster.sweep.space import make_points, resolve_points
from rollmesh.cluster.sweep.tune import Halving, Judge
from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.store.files import to_lines
from rollmesh.store.folder import RunFolder

REWARD = Objective("train/reward_mean")


def candidates(*grid, overrides=()):
    return resolve_points(make_points(grid, []), [], overrides)


def play(folder, trial, status, rewards):
    """Leave what a trial leaves."""
    with folder.claimed(), RunFolder(trial.folder).claimed("train", trial.config):
        trial.status = status
        folder.record([trial])
        folder.write_config(trial)
        rows = [{"step": step, REWARD.metric: reward} for step, reward in enumerate(rewards, 1)]
        (trial.folder / "metrics.jsonl").write_text(to_lines(rows))


def test_the_default_grid():
    tried = [(one.config.optim.lr, one.config.rollout.n) for one in candidates()]
    assert tried == [(1e-6, 4), (1e-6, 8), (2e-5, 4), (2e-5, 8)]


def test_values_may_be_lists_and_text_with_commas():
    prompts = "tasks.maze.system_prompt=Don't stop, 'Go, it''s late', \"a \\\", b\""
    configs = [one.config for one in candidates("optim.betas=[0.9,0.99],[0.8, 0.9]", prompts)]
    assert [config.optim.betas for config in configs[::3]] == [(0.9, 0.99), (0.8, 0.9)]
    assert [config.tasks["maze"].system_prompt for config in configs[:3]] == ["Don't stop", "Go, it's late", 'a ", b']


def test_points_with_the_same_config_run_once():
    assert [one.point["optim.lr"] for one in candidates("optim.lr=1e-6,0.000001,2e-6")] == ["1e-6", "2e-6"]


def test_draws_follow_their_distributions_and_their_seed():
    draws = ["a=loguniform:1e-6:1e-2", "b=uniform:0.999:1", "c=int:2:4", "d=choice:x,[1,2]"]
    points = make_points([], draws, 600, seed=3)
    exponents, near_one = [math.log10(float(one["a"])) for one in points], [float(one["b"]) for one in points]
    assert -6 <= min(exponents) < max(exponents) <= -2 and statistics.median(exponents) == pytest.approx(-4, abs=0.3)
    assert 0.999 <= min(near_one) < max(near_one) <= 1 and len(set(near_one)) > 300
    assert {(one["c"], one["d"]) for one in points} == {(c, d) for c in "234" for d in ("x", "[1,2]")}
    assert make_points([], draws[::-1], 5, seed=3) == points[:5] != make_points([], draws, 5, seed=4)
    crossed = make_points(["e=1,2"], draws, 2, seed=3)
    assert crossed == [{"e": e, **point} for point in points[:2] for e in "12"]


@pytest.mark.parametrize(
    ("grid", "draws", "samples", "message"),
    [
        (["optim.lr"], [], None, "give a key and its values"),
        (["optim.lr=1,,2"], [], None, "is empty"),
        (["optim.betas=[1,2"], [], None, "has no partner"),
        (["a=1"], ["a=int:1:2"], None, "a is swept twice"),
        (["run.dir=a,b"], [], None, "cannot be swept"),
        (["a=1"], [], 3, "needs --random"),
        ([], ["a=unifrom:0:1"], None, "did you mean uniform?"),
        ([], ["a=uniform:1:0"], None, "the lower first"),
        ([], ["a=uniform:0:inf"], None, "the lower first"),
        ([], ["a=int:1:2.5"], None, "whole numbers"),
        ([], ["a=loguniform:0:1"], None, "above 0"),
        (["b=1,2"], ["a=int:1:9"], 501, "1002 trials"),
    ],
)
def test_a_space_that_cannot_be_meant(grid, draws, samples, message):
    with pytest.raises(InputError, match=message):
        make_points(grid, draws, samples)


def test_the_default_metric_is_held_out_success_over_all_tasks_if_every_trial_has_it():
    evaluated, blind = (one.config for one in candidates("eval.every=5,0"))
    assert Objective.choose(None, True, [evaluated, blind]) == REWARD
    rows = [
        {"step": 0, "eval/a/success_rate": 1},
        {"step": 1, "train/success_rate": 1},
        {"step": 2, "eval/a/success_rate": 0.5, "eval/b/success_rate": 1, "eval/b/reward_mean": 7},
        {"step": 3, "eval/a/success_rate": None},
    ]
    assert Objective.choose(None, True, [evaluated]).curve(rows) == {2: 0.75}


def test_ranking_goes_by_status_then_the_last_score_then_the_mean(tmp_path):
    folder = SweepFolder(tmp_path)
    trials = folder.trials(candidates("run.seed=0,1,2,3,4,5"))
    play(folder, trials[0], TrialStatus.FAILED, [9])
    play(folder, trials[1], TrialStatus.STOPPED_EARLY, [5])
    play(folder, trials[2], TrialStatus.FINISHED, [0, 1])
    play(folder, trials[3], TrialStatus.FINISHED, [1, 1])
    play(folder, trials[4], TrialStatus.FINISHED, [4, 0])

    def table(objective):
        ranking = rank([LeaderboardRow.of(trial, objective) for trial in trials], objective)
        return [(row["rank"], row["run.seed"]) for row in csv.DictReader(as_csv(ranking, objective).splitlines())]

    assert table(REWARD) == [("1", "3"), ("2", "2"), ("3", "4"), ("4", "1"), ("", "0"), ("", "5")]
    assert [seed for _, seed in table(Objective(REWARD.metric, maximise=False))] == list("423105")


def test_without_any_success_the_table_and_asha_go_by_reward(tmp_path):
    trials, objective = SweepFolder(tmp_path).trials(candidates("run.seed=0,1")), Objective("eval/*/success_rate")
    curves = {}
    for trial, rewards in zip(trials, ([0.5, 0.42], [0.6, 1.0]), strict=True):
        rows = [
            {"step": step, "eval/a/success_rate": 0.0, "eval/a/reward_mean": reward}
            for step, reward in enumerate(rewards, 1)
        ]
        trial.folder.mkdir()
        (trial.folder / "metrics.jsonl").write_text(to_lines(rows))
        trial.status, curves[trial.name] = TrialStatus.FINISHED, objective.standings(rows)
    ranking = rank([LeaderboardRow.of(trial, objective) for trial in trials], objective)
    table = csv.DictReader(as_csv(ranking, objective).splitlines())
    assert [(row["run.seed"], row["eval/*/reward_mean"]) for row in table] == [("1", "1.0"), ("0", "0.42")]
    assert objective.describe(rows, 2) == "eval/*/reward_mean 1"

    fell, rose = curves.values()
    judge = Judge(Halving(1, 2, dict.fromkeys("ab", 9)), objective, {"a": rose, "b": {}})
    assert judge.stops("b", 1, fell[1])


@pytest.fixture
def earlier(tmp_path):
    folder = SweepFolder(tmp_path)
    statuses = TrialStatus.FINISHED, TrialStatus.STOPPED_EARLY, TrialStatus.FAILED
    for trial, status in zip(folder.trials(candidates("rollout.n=2,3,4")), statuses, strict=True):
        play(folder, trial, status, [1])
    return SweepFolder(tmp_path)


def test_trials_keep_their_names_and_results_in_a_wider_grid(earlier):
    trials = earlier.trials(candidates("rollout.n=5,4,3,2"))
    assert [(trial.name[-1], trial.settled) for trial in trials] == [("3", 0), ("2", 0), ("1", 1), ("0", 1)]


def test_finished_trials_go_on_when_the_run_gets_longer(earlier):
    trials = earlier.trials(candidates("rollout.n=2,3", overrides=["run.steps=99"]))
    assert [trial.status for trial in trials] == [TrialStatus.UNFINISHED, TrialStatus.STOPPED_EARLY]


@pytest.mark.slow
def test_resources_may_change_between_commands_but_not_what_is_learned(earlier):
    warnings = []
    (trial,) = earlier.trials(candidates("rollout.n=2", overrides=["learner.workers=2"]), warnings.append)
    assert trial.settled and "learner.workers changed" in warnings[0]
    with pytest.raises(InputError, match=r"trial-000 ran with rollout\.groups=4, not 9"):
        earlier.trials(candidates("rollout.n=2", overrides=["rollout.groups=9"]))
    with pytest.raises(InputError, match=r"ran with engine\.name=auto, not scripted"):
        earlier.trials(candidates("rollout.n=2", overrides=["engine={name: scripted, replies: [a]}"]))


def test_the_best_config_trains_in_a_folder_of_its_own_and_keeps_an_edited_one(earlier):
    (trial,) = earlier.trials(candidates("rollout.n=2"))
    (earlier.path / "best.yaml").write_text("# mine")
    best = load_config([str(earlier.write_best(trial))])
    assert best.run.dir == str(earlier.path / "best-trial-000")
    assert best.model_dump(exclude={"run": {"dir"}}) == trial.config.model_dump(exclude={"run": {"dir"}})
    assert (earlier.path / "best.earlier-1.yaml").read_text() == "# mine"


def test_one_command_at_a_time(earlier):
    with earlier.claimed(), pytest.raises(InputError, match="another command"), SweepFolder(earlier.path).claimed():
        pass


PAIR, SHARED, WIDE = Plan("apart", 1, 1, 1, 8), Plan("colocated", 2, 2, 1, 8), Plan("apart", 1, 1, 2, 8)


@pytest.mark.parametrize(
    ("plan", "free", "starting", "room"),
    [
        (PAIR, [Node(8, 1)], [], False),  # the Policy alone would fit
        (PAIR, [Node(8, 1), Node(8, 1)], [], True),
        (PAIR, [Node(8, 3)], [PAIR], False),
        (PAIR, [Node(8, 4)], [PAIR], True),
        (PAIR, [Node(0, 2), Node(8)], [], False),
        (SHARED, [Node(8, 2)], [], True),
        (WIDE, [Node(8, 1)] * 4, [], False),
        (WIDE, [Node(8, 2), Node(8, 1)], [], True),
        (PAIR, [Node(8, 2)] * 3, [WIDE], False),  # its two GPUs and a worker could break up every node
        (Plan("cpu", 2, 1, 1, 2), [Node(0.3)], [], True),
        (Plan("cpu", 2, 1, 1, 2), [Node(0.15), Node(0.15)], [], False),
    ],
)
def test_a_trial_starts_only_when_all_of_it_fits(plan, free, starting, room):
    assert fits(plan, free, starting) == room


def test_asha_remembers_earlier_commands_and_spares_a_last_step():
    halving, history = Halving(2, 2, dict.fromkeys("abcd", 4)), {"a": {2: 0.5, 4: 0.9}, "b": {2: 0.7}, "c": {}, "d": {}}
    judge = Judge(halving, REWARD, history)
    assert [judge.stops("c", step, 0.55) for step in (1, 2)] == [False, True]
    assert [judge.stops("b", step, 0.1) for step in (3, 4)] == [False, False]
    assert Judge(halving, Objective(REWARD.metric, maximise=False), history).stops("d", 2, 0.8)
    assert not Judge(halving, REWARD, history).stops("d", 2, 0.8)


@pytest.mark.parametrize(
    ("grid", "nodes", "concurrency", "shared"),
    [
        ("optim.lr=1,2", [Node(2)], None, True),
        ("optim.lr=1", [Node(2)], None, False),
        ("optim.lr=1,2", [Node(2)], 2, False),
        ("optim.lr=1,2", [Node(2), Node(2)], None, False),
        ("engine.name=vllm,transformers", [Node(2)], None, False),
        ("cluster.local=false,true", [Node(2)], None, False),
        ("optim.lr=1,2", [Node(8, gpus=1)], None, False),
        ("optim.lr=1,2", [Node(8, gpus=3)], None, True),
        ("optim.lr=1,2", [Node(8, gpus=4)], None, False),
        ("optim.lr=1,2", [Node(8, gpus=4)], 1, True),
    ],
)
def test_trials_share_a_policy_only_where_they_take_turns_at_equal_ones(tmp_path, grid, nodes, concurrency, shared):
    trials = SweepFolder(tmp_path).trials(candidates(grid))
    plan = common_plan(trials, {trial.name: "one model" for trial in trials}, nodes, concurrency)
    assert (plan and (plan.replicas, plan.workers)) == ((1, 0) if shared else None)
