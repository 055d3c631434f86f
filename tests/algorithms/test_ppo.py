import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.types import ForwardResult
from tests.support.scored import advantages, episode, estimated, group

PPO = "algorithm.name=ppo"
RAW = PPO, "algorithm.whiten=false"
numbers = st.integers(-300, 300).map(lambda hundredths: hundredths / 100)
tokens = st.lists(st.tuples(numbers, numbers.map(lambda value: -abs(value))), min_size=1, max_size=4)
turns = st.lists(st.tuples(numbers, tokens), min_size=1, max_size=5)


def textbook_gae(rewards, values, gammas, lambdas):
    """Each advantage as its own sum of temporal differences."""
    deltas = rewards + gammas * np.append(values[1:], 0) - values
    decay = gammas * lambdas
    return np.array([sum(decay[t:k].prod() * deltas[k] for k in range(t, len(deltas))) for t in range(len(deltas))])


@given(turns, numbers, st.sampled_from([0, 0.5, 0.95, 1]), st.sampled_from([0, 0.7, 1]), st.sampled_from([0, 0.1]))
@pytest.mark.slow
def test_gae_matches_float64(played, final, gamma, lam, coef):
    lengths = [len(own) for _, own in played]
    values, reference = np.array([token for _, own in played for token in own], dtype=np.float64).T
    ends = np.cumsum(lengths) - 1
    rewards, gammas, lambdas = -coef * (-1 - reference), np.ones(len(values)), np.ones(len(values))
    rewards[ends] += [reward for reward, _ in played]
    rewards[-1] += final
    gammas[ends], lambdas[ends] = gamma, lam
    expected = textbook_gae(rewards, values, gammas, lambdas)

    settings = f"algorithm={{gamma: {gamma}, lam: {lam}}}", f"kl={{coef: {coef}, where: reward, estimator: kl}}"
    readings = [ForwardResult(*zip(*own, strict=True)) for _, own in played]
    groups = [group(episode([reward for reward, _ in played], lengths, final))]
    samples, _ = estimated(groups, *RAW, *settings, readings=readings)
    assert np.concatenate([one.advantage for one in samples]) == pytest.approx(expected, abs=1e-9)
    assert np.concatenate([one.returns for one in samples]) == pytest.approx(expected + values, abs=1e-9)


def test_whitening_is_over_the_batchs_tokens_and_leaves_the_targets():
    groups = [group(episode([1], [3])), group(episode([5], [1]))]
    samples, stored = estimated(groups, PPO, readings=[ForwardResult((0, 1, 2)), ForwardResult((1,))])
    raw = np.array([1, 0, -1, 4])
    expected = (raw - raw.mean()) / raw.std(ddof=1)
    assert np.concatenate([one.advantage for one in samples]) == pytest.approx(expected, abs=1e-5)
    assert [one.returns for one in samples] == [(1, 1, 1), (5,)]
    assert stored[0][0][0] == pytest.approx(expected[:3].mean(), abs=1e-5)


@pytest.mark.parametrize("reward", [1, -1])
def test_one_rollout_keeps_the_sign_of_its_outcome(reward):
    found = advantages(
        [group(episode([0, 0, reward]))], PPO, "rollout={n: 1, groups: 1}", readings=[ForwardResult((0,))] * 3
    )
    assert all(value * reward > 0.8 for (value,) in found)


def test_rounding_is_not_whitened_into_a_signal():
    groups = [group(episode([0.1 + 0.2 + 0.3]), episode([0.3 + 0.2 + 0.1]))]
    assert advantages(groups, PPO, readings=[ForwardResult((0,))] * 2) == [(0,), (0,)]


def test_kl_alone_is_not_whitened_into_a_signal():
    readings = [ForwardResult((0,), (-1.01,)), ForwardResult((0,), (-0.99,))]
    found = advantages([group(0, 0)], PPO, "kl={coef: 0.1, where: reward, estimator: kl}", readings=readings)
    assert [value for (value,) in found] == pytest.approx([-1e-3, 1e-3])


@pytest.mark.parametrize(
    ("method", "expected"), [("auto", [2, 0, 1.5, 3]), ("identity", [1, 2, 1.5, 3]), ("mean", [-0.25, -0.5, 0.25, 0.5])]
)
def test_a_normalised_score_goes_to_the_last_turn(method, expected):
    settings = "algorithm={gamma: 0.5, lam: 1}", f"reward.normalize={method}"
    found = advantages([group(episode([2, 0]), episode([0, 3]))], *RAW, *settings, readings=[ForwardResult((0,))] * 4)
    assert [value for (value,) in found] == expected


def test_filtered_groups_enter_no_whitening():
    samples, stored = estimated(
        [group(9, 9), group(0, 2)], PPO, "filter.drop_equal=true", readings=[ForwardResult((0,))] * 2
    )
    assert [one.advantage[0] for one in samples] == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)
    assert stored[0] is None
