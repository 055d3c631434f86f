import math

import numpy as np
import pytest
import torch

from rollmesh.algorithms.loss import LossInputs, policy_loss, value_loss
from rollmesh.config import load_config
from rollmesh.types import ForwardResult, Sample

BASE = "algorithm={clip_low: 0.2, clip_high: 0.3, entropy_coef: 0.1}"


def terms_of(*samples, mean="token"):
    return LossInputs.of(samples, samples, mean, torch.device("cpu"))


def one_token(logprob, anchor, advantage, *settings, behaviour=0.0, reference=0.0, stale=False):
    """The loss less the entropy bonus, its gradient, and whether it was clipped."""
    config, logprobs = load_config([], [BASE, *settings]), torch.tensor([logprob], requires_grad=True)
    terms = terms_of(
        Sample((), (1,), (behaviour,), 1.0, advantage, reading=ForwardResult((), (reference,)), stale=stale)
    )
    loss, clipped = policy_loss(
        logprobs, torch.tensor([anchor]), torch.tensor([2.0]), terms, config.algorithm, config.kl
    )
    loss.backward()
    return loss.item() + 0.2, logprobs.grad.item(), clipped.item()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient", "clipped"),
    [
        (1.0, 2, -2.0, -2.0, False),
        (1.25, 1, -1.25, -1.25, False),
        (1.5, 1, -1.3, 0.0, True),
        (1.5, -1, 1.5, 1.5, False),
        (0.75, -1, 0.8, 0.0, True),
        (0.75, 1, -0.75, -0.75, False),
        (1e60, 0, 0.0, 0.0, False),
    ],
)
def test_each_side_of_each_bound(ratio, advantage, loss, gradient, clipped):
    assert one_token(-200 + math.log(ratio), -200.0, advantage) == pytest.approx((loss, gradient, clipped), abs=1e-4)


@pytest.mark.parametrize(
    ("weight", "stale", "over_cap", "expected"),
    [(3, True, "mask", 3), (3, False, "mask", 1), (6, True, "mask", 0), (6, True, "clamp", 5), (1e60, True, "mask", 0)],
)
def test_a_stale_token_is_weighted_up_to_the_cap(weight, stale, over_cap, expected):
    found = one_token(-1.0, -1.0, 1, f"algorithm.over_cap={over_cap}", behaviour=-1 - math.log(weight), stale=stale)
    assert found == pytest.approx((-expected, -expected, False), abs=1e-5)


@pytest.mark.parametrize(("logprob", "reference"), [(-200.0, 0.0), (0.0, -200.0)])
def test_a_far_reference_gives_the_bound_and_no_gradient(logprob, reference):
    assert one_token(logprob, logprob, 0, "kl.coef=1", reference=reference)[:2] == pytest.approx((10, 0))


@pytest.mark.parametrize("estimator", ["kl", "low_var_kl"])
@pytest.mark.parametrize("mean", ["token", "sequence"])
def test_the_losses_match_float64(mean, estimator):
    draw = np.random.default_rng(0)
    lengths, episodes = [5, 1, 30, 12], [0, 0, 1, 2]
    anchor = -draw.exponential(3, 48) - 3
    new, behaviour, reference = anchor + draw.normal(0, [[0.3], [1.2], [1.0]], (3, 48))
    advantage, entropy, old_value, target, value = draw.normal(0, 1, (5, 48))
    owner, stale = np.repeat(episodes, lengths), np.repeat([True, False, True, False], lengths)

    ratio, weight, gap = np.exp(new - anchor), np.where(stale, np.exp(anchor - behaviour), 1), reference - new
    surrogate = np.maximum(-advantage * ratio, -advantage * ratio.clip(0.8, 1.3)) * weight * (weight <= 5)
    kl = -gap if estimator == "kl" else (np.exp(gap) - gap - 1).clip(-10, 10)
    errors = np.maximum((value - target) ** 2, (value.clip(old_value - 0.5, old_value + 0.5) - target) ** 2) / 2
    assert (weight > 5).any()

    def averaged(values):
        return values.mean() if mean == "token" else np.mean([values[owner == one].mean() for one in range(3)])

    calls = np.split(np.stack([behaviour, advantage, old_value, reference, target]), np.cumsum(lengths)[:-1], axis=1)
    samples = [
        Sample((), (1,) * len(b), b, 1.0, a, 0, member, reading=ForwardResult(v, r), returns=t, stale=number in (0, 2))
        for number, (member, call) in enumerate(zip(episodes, calls, strict=True))
        for b, a, v, r, t in [map(tuple, call)]
    ]
    config, terms = load_config([], [BASE, f"kl={{coef: 0.3, estimator: {estimator}}}"]), terms_of(*samples, mean=mean)
    losses, _ = policy_loss(*torch.tensor(np.stack([new, anchor, entropy])).float(), terms, config.algorithm, config.kl)
    assert losses @ terms.weight == pytest.approx(averaged(surrogate - 0.1 * entropy + 0.3 * kl), rel=1e-5)
    assert value_loss(torch.tensor(value).float(), terms, 0.5) @ terms.weight == pytest.approx(
        averaged(errors), rel=1e-5
    )
