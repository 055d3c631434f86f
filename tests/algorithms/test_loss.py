import math

import pytest
import torch

from rollmesh.algorithms.loss import clipped_loss
from rollmesh.config import load_config

CONFIG = load_config([], ["algorithm.clip_low=0.2", "algorithm.clip_high=0.3", "algorithm.entropy_coef=0.1"]).algorithm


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
    logprob, entropy = torch.tensor(-200 + math.log(ratio), requires_grad=True), torch.tensor(2.0)
    value, was_clipped = clipped_loss(logprob, torch.tensor(-200.0), torch.tensor(float(advantage)), entropy, CONFIG)
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss - 0.2, gradient), abs=1e-4)
    assert was_clipped == clipped
