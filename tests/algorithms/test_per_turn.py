"""verl-agent's arithmetic, in which every turn is a row."""

from dataclasses import replace

import pytest

from rollmesh.errors import InputError
from rollmesh.types import ForwardResult
from tests.support import scored

PER_TURN = "reward.per_turn=true", "reward.invalid_penalty=1", "algorithm.gamma=1", "algorithm.lam=1"


def advantages(*settings, **options):
    """A short episode earns 5. A long one earns 2 at its end, and its first turn is invalid: scores 5; 1, 2, 2."""
    long = scored.episode([0, 0, 2])
    first = replace(long.turns[0], outcome=replace(long.turns[0].outcome, valid=False))
    group = scored.group(5, replace(long, turns=(first, *long.turns[1:])))
    return scored.advantages([group], *PER_TURN, *settings, **options)


def test_grpo_normalises_over_turns_and_charges_only_the_invalid_one():
    assert advantages("algorithm.scale_by_std=false") == [2.5, -1.5, -0.5, -0.5]
    assert advantages() == pytest.approx([value / 3**0.5 for value in (2.5, -1.5, -0.5, -0.5)], abs=1e-5)


def test_gigpo_charges_a_turns_return_after_discounting():
    # Only the first turns share a state. Their returns are 5, and 2 / 4 - 1.
    found = advantages("algorithm.name=gigpo", "algorithm.gamma=0.5", "algorithm.scale_by_std=false")
    assert found == [2.5 + 2.75, -1.5 - 2.75, -0.5, -0.5]


def test_rloo_leaves_one_turn_out():
    assert advantages("algorithm.name=rloo") == pytest.approx([5 - 5 / 3, 1 - 3, 2 - 8 / 3, 2 - 8 / 3])


def test_ppo_takes_a_turns_score_for_its_return():
    readings = [ForwardResult(values=(0.5,))] * 4
    found = advantages("algorithm.name=ppo", "algorithm.whiten=false", readings=readings)
    assert found == [(4.5,), (0.5,), (1.5,), (1.5,)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["reward.per_turn=false"], "needs reward.per_turn"),
        (["algorithm.name=reinforce_pp"], "not for reinforce_pp"),
        (["reward.grouping=batch"], "reward.grouping is for an episode's score"),
        (["algorithm.name=ppo", "algorithm.gamma=0.9"], "does not look past a turn"),
        (["algorithm.minibatch_turns=8", "algorithm.minibatches=2"], "give one"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        advantages(*settings)
