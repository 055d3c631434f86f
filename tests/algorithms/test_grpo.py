import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.algorithms.rewards import normalise

rewards = st.integers(-10_000, 10_000).map(lambda hundredths: hundredths / 100)


def test_known_values():
    assert normalise([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert normalise([1, 0, 0, 0], scale_by_std=False) == [0.75, -0.25, -0.25, -0.25]


@given(rewards, st.integers(0, 64))
def test_equal_rewards_give_exactly_no_advantage(reward, size):
    assert normalise([reward] * size) == [0.0] * size


def test_the_order_of_a_sum_gives_no_advantage():
    forwards, backwards = 0.1 + 0.2 + 0.3, 0.3 + 0.2 + 0.1
    assert forwards != backwards
    assert normalise([forwards] * 7 + [backwards]) == [0.0] * 8


def test_seven_against_one():
    assert normalise([0.35] * 7 + [0.4]) == pytest.approx([-(8**-0.5)] * 7 + [7 * 8**-0.5], rel=1e-4)


@given(st.lists(rewards, min_size=2, max_size=16).filter(lambda values: len(set(values)) > 1))
def test_matches_float64(values):
    array = np.array(values, dtype=np.float64)
    assert normalise(values) == pytest.approx((array - array.mean()) / (array.std(ddof=1) + 1e-6), abs=1e-9)
