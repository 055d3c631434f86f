"""RLOO, REINFORCE++ and the length penalty, against their definitions in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from rollmesh.algorithms.overlong import with_length_penalty
from rollmesh.algorithms.rewards import chosen
from rollmesh.config import load_config
from rollmesh.types import ForwardResult, Observation, Outcome
from tests.algorithms.test_rewards import penalised
from tests.support.scored import advantages, episode, estimated, group

LENGTHS = [[[2, 3], [1], [4, 1, 2]], [[5], [2, 2]]]  # by group, episode and turn


def by_definition(name, rewards, gamma, discount):
    """`rewards` are by group, episode, turn and token. Returns an advantage for each token."""
    found = []
    for members in rewards:
        totals = np.array([np.concatenate(turns).sum() for turns in members])
        for number, turns in enumerate(members):
            for turn, tokens in enumerate(turns):
                later = sum(gamma**ahead * one.sum() for ahead, one in enumerate(turns[turn + 1 :], 1))
                baseline = np.delete(totals, number).mean() if name == "rloo" else totals.mean()
                score = (totals[number] - baseline) * discount ** (len(turns) - 1 - turn)
                found += [tokens[at:].sum() + later if name == "reinforce_pp" else score for at in range(len(tokens))]
    return np.array(found)


@pytest.mark.parametrize("coef", [0, 0.2])
@pytest.mark.parametrize(
    ("name", "gamma", "discount", "whiten"),
    [
        ("rloo", 1, 1, False),
        ("rloo", 1, 0.5, False),
        ("reinforce_pp", 1, 1, True),
        ("reinforce_pp", 0.5, 1, True),
        ("reinforce_pp", 0.5, 1, False),
        ("reinforce_pp_baseline", 1, 1, True),
        ("reinforce_pp_baseline", 1, 0.5, False),
    ],
)
def test_each_estimator_matches_float64(name, gamma, discount, whiten, coef):
    draw, groups, readings, rewards = np.random.default_rng(0), [], [], []
    for members in LENGTHS:
        episodes = []
        rewards.append([])
        for lengths in members:
            earned, references = draw.normal(size=len(lengths)), [-draw.exponential(size=n) for n in lengths]
            episodes.append(episode(earned.tolist(), lengths))
            readings += [ForwardResult(reference=tuple(one)) for one in references]
            rewards[-1].append([-coef * (-1 - one) for one in references])
            for tokens, reward in zip(rewards[-1][-1], earned, strict=True):
                tokens[-1] += reward
        groups.append(group(*episodes))
    expected = by_definition(name, rewards, gamma, discount)
    if whiten:
        expected = (expected - expected.mean()) / expected.std(ddof=1)

    settings = f"algorithm={{name: {name}, gamma: {gamma}, whiten: {whiten}}}", f"reward.turn_discount={discount}"
    samples, _ = estimated(groups, *settings, f"kl={{coef: {coef}, where: reward, estimator: kl}}", readings=readings)
    found = np.concatenate([np.broadcast_to(one.advantage, len(one.sampled)) for one in samples])
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["rloo", "reinforce_pp", "reinforce_pp_baseline"])
def test_equal_rewards_give_exactly_nothing_also_beside_lost_and_empty_episodes(name):
    groups = [group(0.1 + 0.2, 0.3, 0.3), group(), group(0.3), group(episode([]))]
    assert np.ravel(advantages(groups, f"algorithm.name={name}")).tolist() == [0] * 4


@pytest.mark.parametrize("name", ["reinforce_pp", "reinforce_pp_baseline"])
def test_a_filtered_group_has_no_part_in_the_whitening(name):
    found = advantages([group(9, 9), group(0, 1, 2)], f"algorithm.name={name}", "filter.drop_equal=true")
    assert np.ravel(found) == pytest.approx([-1, 0, 1], abs=1e-5)


@pytest.mark.parametrize(("name", "expected"), [("rloo", [-2.25, 2]), ("reinforce_pp_baseline", [-1.25, 1])])
def test_a_penalty_stays_out_of_the_baseline(name, expected):
    found = advantages([group(penalised(0, -0.25), 2)], f"algorithm={{name: {name}, whiten: false}}")
    assert np.ravel(found).tolist() == expected


@pytest.mark.parametrize(
    ("limit", "penalties"), [(10, [0, 0, -0.125, -0.5, -0.75]), ("null", [0, -0.25, -0.375, -0.125, -0.5])]
)
def test_the_length_penalty_joins_the_reward_before_it_is_normalised(limit, penalties):
    lengths = [[2], [6], [7], [5, 5], [8, 4]]
    played = group(*(episode([0] * len(own), own, final=1) for own in lengths))
    setting = f"reward={{overlong_buffer: 4, overlong_limit: {limit}, overlong_factor: 0.5}}"
    config = load_config([], [setting, "tasks.maze.max_tokens=8"])
    (found,) = with_length_penalty([replace(played, spec=replace(played.spec, max_tokens=8))], config.reward)
    assert [(one.reward - 1, one.components["overlong_penalty"]) for one in found.episodes] == [
        (penalty, penalty) for penalty in penalties
    ]
    scores = (np.array(penalties) - np.mean(penalties)) / np.std(penalties, ddof=1)
    assert advantages([found]) == pytest.approx(np.repeat(scores, [len(own) for own in lengths]), rel=1e-4)


@pytest.mark.parametrize(("metric", "kept"), [("reward", [0]), ("success", [1]), ("form", [2])])
def test_the_filter_looks_at_its_metric(metric, kept):
    def ending(**final):
        return replace(episode([0]), final=Outcome(Observation(""), **final))

    groups = [group(0, 1), group(0, ending(success=True)), group(0, ending(components={"form": 1}))]
    config = load_config([], [f"filter={{drop_equal: true, metric: {metric}}}"])
    assert np.flatnonzero(chosen(groups, config.filter)).tolist() == kept
