import pytest

from rollmesh.types import Call, Episode, Image, Observation, Outcome, ResetResult, Stop, Turn
from tests.support import scored


def advantages(walks, *settings):
    """A walk is the observation before each turn with that turn's reward, and then the final scoring."""
    episodes = []
    for *steps, final in walks:
        seen = [one if isinstance(one, Observation) else Observation(one) for one, _ in [*steps, ("end", 0)]]
        turns = tuple(Turn("", Outcome(after, reward)) for after, (_, reward) in zip(seen[1:], steps, strict=True))
        calls = (Call(None, 0, (), (1,), (0.0,), 0, 1.0),) * len(turns)
        episodes.append(Episode(ResetResult(seen[0]), calls, turns, Stop.DONE, Outcome(seen[-1], final)))
    return scored.advantages([scored.group(*episodes)], *(f"algorithm.{one}" for one in ("name=gigpo", *settings)))


# With gamma 1/2:       returns       total
WALKS = [
    [("A", 0), ("B", 0), 4],  # 2, 4      4
    [("A", 0), ("A", 1), ("B", 0), 0],  # 0.5, 1, 0    1
    [("A", -2), ("C", 0), 0],  # -2, 0     -2
]
# Totals have mean 1 and standard deviation 3.
# From A the returns are 2, 0.5, 1 and -2: mean 0.375, squares 2.640625 + 0.015625 + 0.390625 + 5.640625 = 8.6875.
# From B they are 4 and 0: mean 2, squares 8. C is seen once, and gives nothing.
A, B = (8.6875 / 3) ** 0.5, 8**0.5


def test_the_worked_example_with_means():
    expected = [3 + 1.625, 3 + 2, 0 + 0.125, 0 + 0.625, 0 - 2, -3 - 2.375, -3 + 0]
    assert advantages(WALKS, "gamma=0.5", "scale_by_std=false") == expected


def test_the_worked_example_with_standard_deviations_and_a_weight():
    steps = [1.625 / A, 2 / B, 0.125 / A, 0.625 / A, -2 / B, -2.375 / A, 0]
    expected = [episode + 0.5 * step for episode, step in zip([1, 1, 0, 0, 0, -1, -1], steps, strict=True)]
    assert advantages(WALKS, "gamma=0.5", "step_weight=0.5") == pytest.approx(expected, abs=1e-5)


def test_a_long_episode_weighs_no_more_than_a_short_one():
    walks = [[("A", 0), 1], [("B", 0), ("C", 0), ("D", 0), 0]]
    assert advantages(walks, "scale_by_std=false") == [0.5, -0.5, -0.5, -0.5]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (Observation("12:00", state_key="desk"), Observation("12:01", state_key="desk"), True),
        (Observation("look", state_key="a"), Observation("look", state_key="b"), False),
        (Observation("look", [Image("a", (1, 1), b"")]), Observation("look", [Image("a", (1, 1), b"")]), True),
        (Observation("look", [Image("a", (1, 1), b"")]), Observation("look", [Image("b", (1, 1), b"")]), False),
    ],
)
def test_the_anchor_is_the_state_key_or_else_the_whole_observation(first, second, same):
    assert advantages([[(first, 1), 0], [(second, 0), 0]], "scale_by_std=false") == ([1, -1] if same else [0.5, -0.5])


def test_equal_episodes_give_exactly_no_advantage():
    assert advantages([[("A", 0.1), ("B", 0.35), 0.7]] * 8) == [0.0] * 16
