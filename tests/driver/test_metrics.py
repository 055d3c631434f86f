"""Figures about episodes, against values worked out by hand."""

from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest

from rollmesh.driver.metrics import batch_metrics, eval_metrics, totals
from rollmesh.types import (
    Call,
    Episode,
    FailureRecord,
    Group,
    GroupSpec,
    Observation,
    Outcome,
    ResetResult,
    Span,
    Stop,
    Turn,
)


def episode(reward, success=False, invalid_turns=0):
    outcomes = [Outcome(Observation(""), valid=False)] * invalid_turns
    outcomes.append(Outcome(Observation(""), reward, True, success))
    calls = tuple(Call(None, 0, (1,), (2,), (0.0,), 0, 1.0, cut=not outcome.valid) for outcome in outcomes)
    return Episode(ResetResult(Observation("")), calls, tuple(Turn("go", outcome) for outcome in outcomes), Stop.DONE)


def group(task, n, *episodes, faults=0):
    return Group(GroupSpec(task, 0, 0, n, 1, 1.0), episodes, ("down",) * faults)


def test_queues_and_machines_are_measured_over_every_attempt():
    def played(machine, waited, held):
        spans = Span("waiting", 100, waited), Span("stepping", 100 + waited, held)
        return replace(episode(1), opening=ResetResult(Observation(""), machine=machine), spans=spans)

    fault = FailureRecord("down")
    fault.machine, fault.spans = "b", played("b", 0, 2).spans
    batch = replace(group("a", 3, played("a", 0, 6), played("a", 6, 4), played(None, 1, 1)), faults=(fault,))
    figures = {"tokens_per_second": 3 / 10, "queue_depth": 7 / 10, "lease_wait": 2, "machine_use": 12 / 20}
    assert {name: batch_metrics([batch])[f"time/{name}"] for name in figures} == pytest.approx(figures)


def test_the_time_before_a_resume_is_in_no_rate():
    before, after = (replace(episode(1), spans=(Span("stepping", start, 2),)) for start in (100, 90_000))
    assert batch_metrics([group("a", 2, before, after)])["time/tokens_per_second"] == 2 / 4


def test_a_batch_is_measured_over_its_scored_episodes():
    assert batch_metrics([group("a", 2, episode(3, True, 2), faults=3), group("a", 1, episode(-1))]) == {
        "rollout/tokens": 4,
        "train/reward_mean": 1,
        "train/reward_std": 2,
        "train/reward_max": 3,
        "train/success_rate": 0.5,
        "train/a/reward_mean": 1,
        "train/a/success_rate": 0.5,
        "rollout/episodes": 2,
        "rollout/faults": 3,
        "rollout/dropped": 1,
        "rollout/episode_length": 2,
        "rollout/valid_actions": 0.5,
        "rollout/cut_replies": 0.5,
        "rollout/long_cut_replies": 0,
        "rollout/at_turn_limit": 0,
        "rollout/at_time_limit": 0,
        "time/episode_waiting": 0,
        "time/episode_generating": 0,
        "time/episode_environment": 0,
    }
    varied, alike = group("a", 2, episode(0), episode(1)), group("a", 2, episode(0.1 + 0.2 - 0.3), episode(0))
    assert batch_metrics([varied, alike, group("a", 1, episode(5))])["train/varied_groups"] == 0.5


def test_lost_episodes_give_no_score_rather_than_zero():
    lost = group("a", 2, faults=6)
    assert batch_metrics([lost]) == {"rollout/episodes": 0, "rollout/faults": 6, "rollout/dropped": 2}
    metrics = eval_metrics([lost, group("b", 1, episode(1, True)), group("b", 1, episode(0))])
    assert {key: value for key, value in metrics.items() if "success" in key} == {"eval/b/success_rate": 0.5}
    assert (metrics["eval/a/dropped"], metrics["eval/b/dropped"]) == (2, 0)


def test_totals_weigh_steps_by_their_episodes_and_keep_evaluation_apart():
    rows = [
        {"step": 0, **eval_metrics([group("a", 2, episode(9, True), faults=1)])},
        {"step": 1, **batch_metrics([group("a", 3, episode(4, True), faults=6)])},
        {"step": 2, **batch_metrics([group("a", 3, *[episode(0)] * 3)])},
        {"step": 3, **batch_metrics([group("a", 3, faults=9)])},
    ]
    evaluation = {"a": {"step": 0, "episodes": 1, "success_rate": 1, "reward_mean": 9}}
    assert totals(rows, training=True) == {
        "steps": 3,
        "episodes": 4,
        "faults": 16,
        "dropped": 6,
        "reward_mean": 1,
        "success_rate": 0.25,
        "eval": evaluation,
    }
    assert (totals(rows[:1], training=False)["reward_mean"], totals([], training=True)["reward_mean"]) == (9, None)


def test_pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_success():
    items = [[True, False, False, True, False], [False] * 5, [False, True, False], []]  # the last two lost some
    metrics = eval_metrics([group("a", 5, *(episode(0, won) for won in item)) for item in items])
    for k in range(1, 6):
        shares = [fmean(map(any, combinations(item, k))) for item in items if len(item) >= k]
        assert metrics[f"eval/a/pass@{k}"] == pytest.approx(fmean(shares))
    assert totals([{"step": 0, **metrics}], training=False)["eval"]["a"]["pass@5"] == 0.5
    assert "eval/a/pass@3" not in eval_metrics([group("a", 3, episode(0), episode(0)), group("a", 3)])
