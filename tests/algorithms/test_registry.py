"""A user's own advantage function and loss: what they are given, what they may return, and what is refused."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from rollmesh.algorithms import registry
from rollmesh.algorithms.loss import LossInputs, policy_loss
from rollmesh.config import load_config
from rollmesh.errors import InputError, RunError
from rollmesh.types import ForwardResult, Sample
from rollmesh.utils.functions import forget, give
from tests.support.scored import advantages, episode, group

GROUPS = [group(episode([0, 0]), 0), group(), group(0, episode([0, 0]))]


@pytest.fixture
def naming():
    """Makes the setting that gives an object to one of `algorithm`'s keys."""
    names = []

    def setting(key, function):
        names.append(give(function))
        return f"algorithm.{key}='{names[-1]}'"

    yield setting
    forget(names)


def returning(result):
    def mine(groups):
        return result

    return mine


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([[1, 2], [3, 4]], [1, 1, 2, 3, 4, 4]),
        (np.array([[1, 2], [3, 4]]), [1, 1, 2, 3, 4, 4]),
        (torch.tensor([1.0, 2, 3, 4]), [1, 1, 2, 3, 4, 4]),
        ((np.float32(1), torch.tensor(2), 3.0, 4), [1, 1, 2, 3, 4, 4]),
        ([[[1, 2], [3]], [4, np.array([5, 6])]], [1, 2, 3, 4, 5, 6]),
        ([[1, 2], [3], [4], [5, 6]], [1, 2, 3, 4, 5, 6]),
        (range(1, 7), [1, 2, 3, 4, 5, 6]),
    ],
)
def test_advantages_come_by_episode_or_by_turn_and_nested_or_flat(naming, result, expected):
    assert advantages(GROUPS, naming("name", returning(result))) == expected


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None for 2 groups with 4 episodes and 6 turns"),
        (1.0, "returned 1.0 for"),
        ([1, 2], r"returned \[1, 2\] \(length 2\) for"),
        ([[1, 2, 3], [4]], "should return a list for each group"),
        ([[[1], 2], [3, 4]], "should return a list for each group"),
        ([[1, "2"], [3, None]], "should return a list for each group"),
        (dict.fromkeys(range(4), 1), "should return a list for each group"),
        ([[1, 2], [math.nan, 4]], "returned nan for episode 2"),
        ([1, 2, 3, 4, 5, math.inf], "returned inf for episode 3"),
    ],
)
def test_other_results_are_refused_by_the_functions_name(naming, result, message):
    with pytest.raises(InputError, match=f"^advantage function mine .*{message}"):
        advantages(GROUPS, naming("name", returning(result)))


def test_numbers_that_could_be_by_episode_or_by_turn_are_refused(naming):
    with pytest.raises(InputError, match="could be one for each episode or one for each turn"):
        advantages([group(episode([]), episode([0, 0]))], naming("name", returning([1, 2])))


def test_an_advantage_function_that_raises_is_named(naming):
    def scaled(groups):
        return (one.reward / one.reward for own in groups for one in own.episodes)

    with pytest.raises(RunError, match="advantage function scaled failed: ZeroDivisionError"):
        advantages(GROUPS, naming("name", scaled))


def test_kl_in_the_reward_and_the_turn_discount_apply_to_a_users_advantages(naming):
    settings = "kl={coef: 0.5, where: reward, estimator: kl}", "reward.turn_discount=0.5"
    readings = [ForwardResult(reference=(-2,)), ForwardResult(reference=(-4,))]
    found = advantages([group(episode([0, 0]))], naming("name", returning([10])), *settings, readings=readings)
    assert found == [4, 8]


@pytest.mark.parametrize("name", sorted(registry.ESTIMATORS.keys() - {"sft", "distill"}))
def test_a_built_in_estimator_gives_the_same_under_its_path(name):
    function, groups = registry.ESTIMATORS[name], [group(episode([0, 1]), 3, 0), group(2, 1)]
    readings = [ForwardResult(values=(0.5,))] * 6
    by_path = advantages(groups, f"algorithm.name={function.__module__}:{function.__name__}", readings=readings)
    assert by_path == advantages(groups, f"algorithm.name={name}", readings=readings)
    assert np.any(by_path)


async def awaited(logprobs):
    return logprobs


def changes_what_backward_needs(logprobs):
    return logprobs.exp().mul_(2)


@pytest.mark.parametrize(
    ("key", "function", "settings", "message"),
    [
        ("loss", lambda logprobs: logprobs.mean(), [], r"loss lambda returned the shape \(\)\. .* for each token"),
        ("loss", lambda logprobs: logprobs[:, None], [], r"returned the shape \(\d+, 1\)"),
        ("loss", lambda logprobs: 0.0, [], "returned a float"),
        ("loss", lambda logprobs: (logprobs, {}), [], "returned a tuple"),
        ("loss", lambda logprobs, mask: logprobs, [], "nothing fills its parameter 'mask'; it may take logprobs, old"),
        ("loss", lambda logprobs: logprobs.sum(dim=1), [], "loss lambda failed: IndexError.*in a trial"),
        ("loss", changes_what_backward_needs, [], "changes_what_backward_needs cannot be differentiated"),
        ("loss", awaited, [], "loss awaited is async"),
        ("loss", lambda logprobs: logprobs, ["algorithm.clip_high=0.3"], "algorithm.clip_high would have no effect"),
        ("loss", lambda rollout_logprobs: rollout_logprobs, ["algorithm.over_cap=clamp"], "weighs stale tokens itself"),
        ("name", lambda rewards: rewards, [], "advantage function lambda: nothing fills its parameter 'rewards'"),
        ("name", returning([]), ["reward.normalize=mean"], "reward.normalize would have no effect"),
        ("name", returning([]), ["algorithm.gamma=0.5"], "algorithm.gamma would have no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(naming, key, function, settings, message):
    with pytest.raises(InputError, match=message):
        registry.check(load_config([], [naming(key, function), *settings]))


def test_a_loss_that_takes_the_settings_gets_them_changed(naming):
    seen = []

    def mine(logprobs, algorithm):
        seen.append(algorithm.clip_high)
        return logprobs

    registry.check(load_config([], [naming("loss", mine), "algorithm.clip_high=0.3"]))
    assert seen == [0.3]


@pytest.mark.parametrize(
    ("function", "needed"),
    [(lambda logprobs: logprobs, False), (lambda **given: given, False), (lambda ref_logprobs: ref_logprobs, True)],
)
def test_only_a_loss_that_names_the_reference_has_one_loaded(naming, function, needed):
    assert registry.needs_reference(load_config([], [naming("loss", function)])) == needed


@pytest.mark.parametrize(
    ("function", "weight"),
    [(lambda advantages: advantages, math.e), (lambda advantages, rollout_logprobs: advantages, 1)],
)
def test_stale_tokens_are_weighted_unless_the_loss_takes_the_samplers_logprobs(naming, function, weight):
    config, samples = load_config([], [naming("loss", function)]), [Sample((), (1,), (-1.0,), 1.0, 1.0, stale=True)]
    terms, zero = LossInputs.of(samples, samples, "token", torch.device("cpu")), torch.zeros(1)
    assert policy_loss(zero, zero, zero, terms, config.algorithm, config.kl)[0].item() == pytest.approx(weight)


@pytest.mark.slow
def test_checking_built_in_names_imports_no_torch():
    script = (
        "import sys; from rollmesh.algorithms import registry; from rollmesh.config import load_config\n"
        "config = load_config([], ['algorithm={name: rloo, loss: gspo}'])\n"
        "registry.check(config); print(registry.needs_reference(config), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "False False\n"
