"""Each built-in loss and mean, against values and gradients that are worked out in NumPy."""

import numpy as np
import pytest
import torch

from rollmesh.algorithms.loss import LossInputs, policy_loss
from rollmesh.config import load_config
from rollmesh.types import Sample

CALLS = [(0, 0, 5), (0, 1, 9), (0, 0, 3), (1, 0, 30), (1, 1, 1), (2, 0, 6), (2, 1, 6)]  # group, episode, tokens
OWNER = np.repeat([2 * group + episode for group, episode, _ in CALLS], [length for *_, length in CALLS])


def by_hand(name, dual, new, old, advantage):
    """Each token's loss, its derivative, and whether a bound took the ratio's place."""
    ratio = np.exp(new - old)
    if name == "cispo":
        weight = ratio.clip(0.8, 1.3)
        return -weight * advantage * new, -weight * advantage, weight != ratio
    if name == "gspo":
        ratio = np.array([np.prod(ratio[one == OWNER]) ** (1 / np.sum(one == OWNER)) for one in OWNER])
    used = np.where(advantage > 0, np.minimum(ratio, 1.3), ratio.clip(0.8, dual or np.inf))
    return -used * advantage, -ratio * advantage * (used == ratio), used != ratio


@pytest.mark.parametrize("mean", ["token", "sequence", "sequence_sum", "constant"])
@pytest.mark.parametrize(("name", "dual"), [("clip", None), ("clip", 3), ("gspo", None), ("gspo", 3), ("cispo", None)])
def test_loss_gradient_and_clipping_match_float64(name, dual, mean):
    draw = np.random.default_rng(0)
    old = -draw.exponential(2, len(OWNER)) - 3
    new = old + np.array([0.0, 0.6, -0.6, 0.1, 1.6, -1.0])[OWNER] + draw.normal(0, 0.2, len(OWNER))
    behaviour, advantage = old + draw.normal(0, 0.3, len(OWNER)), draw.normal(0, 1, len(OWNER))
    share = {
        "token": 1 / len(OWNER),
        "sequence": 1 / (6 * np.bincount(OWNER)[OWNER]),
        "sequence_sum": 1 / 6,
        "constant": 1 / (6 * 50),
    }[mean] * np.where(OWNER == 1, np.exp(old - behaviour), 1)
    losses, slopes, clipped = by_hand(name, dual, new, old, advantage)
    assert 0 < clipped.sum() < len(OWNER) and ((new - old > np.log(3)) & (advantage < 0)).any()

    parts = np.split(np.stack([behaviour, advantage]), np.cumsum([length for *_, length in CALLS])[:-1], axis=1)
    samples = [
        Sample((), (1,) * length, tuple(b), 1.0, tuple(a), group, episode, stale=(group, episode) == (0, 1))
        for (group, episode, length), (b, a) in zip(CALLS, parts, strict=True)
    ]
    settings = f"algorithm={{loss: {name}, clip_high: 0.3, dual_clip: {dual or 'null'}, loss_mean: {mean}}}"
    config = load_config([], [settings, "tasks.maze.max_tokens=50"])
    terms = LossInputs.of(samples, samples, mean, torch.device("cpu"), config.loss_scale)
    logprobs, anchors = torch.tensor(new).float().requires_grad_(), torch.tensor(old).float()
    found, flags = policy_loss(logprobs, anchors, torch.zeros_like(anchors), terms, config.algorithm, config.kl)
    (loss := found @ terms.weight).backward()
    assert loss.item() == pytest.approx((losses * share).sum(), rel=1e-4)
    assert logprobs.grad.tolist() == pytest.approx(slopes * share, rel=1e-4)
    assert flags.tolist() == clipped.tolist()


@pytest.mark.parametrize("name", ["clip", "gspo", "cispo"])
def test_a_ratio_that_would_overflow_stays_finite(name):
    config, samples = load_config([], [f"algorithm.loss={name}"]), [Sample((), (1, 1), (0.0, 0.0), 1.0, (0.0, -1.0))]
    logprobs, terms = torch.zeros(2, requires_grad=True), LossInputs.of(samples, samples, "token", torch.device("cpu"))
    losses, _ = policy_loss(logprobs, torch.full((2,), -200.0), torch.zeros(2), terms, config.algorithm, config.kl)
    losses.sum().backward()
    assert losses.isfinite().all() and logprobs.grad.isfinite().all()
