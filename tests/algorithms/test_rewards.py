import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.algorithms.rewards import chosen
from rollmesh.config import load_config
from rollmesh.types import ForwardResult
from tests.support.scored import advantages, episode, estimated, group

rewards = st.lists(st.integers(-500, 500).map(lambda hundredths: hundredths / 100), max_size=14)
batches = st.lists(st.tuples(st.sampled_from("ab"), rewards), min_size=1, max_size=5)


@pytest.mark.slow
@pytest.mark.parametrize("grouping", ["group", "task", "batch"])
@pytest.mark.parametrize("method", ["identity", "mean", "mean_std", "asym_clip"])
@given(batch=batches)
def test_normalising_matches_float64(batch, grouping, method):
    values = np.array([value for _, own in batch for value in own], dtype=np.float64)
    names = [{"group": str(number), "task": task, "batch": ""}[grouping] for number, (task, _) in enumerate(batch)]
    pools = np.repeat(names, [len(own) for _, own in batch])
    expected = values.copy()
    for own in (pools == name for name in set(pools) if method != "identity"):
        expected[own] -= values[own].mean()
        if method != "mean":
            expected[own] = expected[own] / (values[own].std(ddof=1) + 1e-6) if np.ptp(values[own]) else 0
    config = f"reward={{normalize: {method}, grouping: {grouping}}}"
    found = advantages([group(*own, task=task) for task, own in batch], config)
    assert found == pytest.approx(expected.clip(-1, 3) if method == "asym_clip" else expected, abs=1e-9)


def test_the_asymmetric_clip_bounds_both_sides():
    found = advantages([group(1, *[0] * 15), group(0, *[1] * 15)], "reward.normalize=asym_clip")
    assert (found[0], found[16]) == (3, -1)


def test_earlier_turns_get_a_discounted_share():
    groups = [group(episode([0, 0, 2]), episode([0]))]
    assert advantages(groups, "reward={normalize: mean, turn_discount: 0.5}") == [0.25, 0.5, 1, -1]


@pytest.mark.parametrize("name", ["grpo", "gigpo"])
@pytest.mark.parametrize(("estimator", "cost"), [("kl", 2), ("low_var_kl", math.exp(-2) + 1)])
def test_kl_in_the_reward_keeps_its_size_in_an_equal_group(name, estimator, cost):
    settings = f"algorithm.name={name}", f"kl={{coef: 0.1, estimator: {estimator}}}"
    readings = [ForwardResult(reference=(-3, -3)), ForwardResult(reference=(-1,))]
    groups = [group(episode([1], [2]), episode([1]))]
    assert advantages(groups, *settings, "kl.where=reward", readings=readings) == pytest.approx([-0.2 * cost, 0])
    assert advantages(groups, *settings, "kl.where=loss", readings=readings) == [0, 0]


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ("{}", [0, 1, 2, 3, 5]),
        ("{drop_equal: true}", [0, 2, 3, 5]),
        ("{keep: 0.4}", [0, 2, 5]),
        ("{keep: 0.59}", [0, 2, 5]),
        ("{keep: 0.4, by: std_rev}", [1, 3, 5]),
        ("{keep: 0.4, by: std_rev, drop_equal: true}", [0, 3, 5]),
        ("{keep: 0.01}", [2, 5]),
    ],
)
def test_each_task_keeps_its_share_of_groups(setting, kept):
    groups = [group(0, 2), group(7, 7), group(0, 3), group(0, 1), group(), group(0, 0.1, task="other")]
    assert np.flatnonzero(chosen(groups, load_config([], [f"filter={setting}"]).filter)).tolist() == kept


def test_a_filtered_group_gives_no_samples_and_still_counts_in_the_batchs_baseline():
    settings = "filter.drop_equal=true", "reward={normalize: mean, grouping: batch}"
    samples, stored = estimated([group(5, 5), group(0, 2)], *settings)
    assert ([(one.group, one.advantage) for one in samples], stored) == ([(1, -3), (1, -1)], [None, [[-3], [-1]]])


def penalised(reward, penalty):
    played = episode([reward])
    (turn,) = played.turns
    return replace(
        played, turns=(replace(turn, outcome=replace(turn.outcome, reward=reward + penalty, penalty=penalty)),)
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["algorithm.name=grpo"], [-1.25, 0, 1]),
        (["algorithm.name=gigpo"], [-2.25, 0, 2]),
        (["algorithm={name: ppo, whiten: false}", "reward.normalize=asym_clip"], [-1.25, 0, 1]),
        (["algorithm={name: ppo, whiten: false}"], [-0.25, 10, 20]),
        (["reward.normalize=identity"], [-0.25, 10, 20]),
    ],
)
def test_a_penalty_is_added_after_normalising(settings, expected):
    groups = [group(penalised(0, -0.25), 10, 20)]
    found = advantages(groups, *settings, readings=[ForwardResult(values=(0.0,))] * 3)
    assert np.ravel(found) == pytest.approx(expected, abs=1e-5)
    assert groups[0].episodes[0].reward == -0.25


def test_a_penalty_alone_is_not_scaled_up():
    assert advantages([group(penalised(0.3, -0.1), 0.3)]) == [-0.1, 0]
