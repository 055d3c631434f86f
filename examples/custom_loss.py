"""Train on the default maze with a loss of your own. Further arguments are settings, such as run.steps=4."""

import sys

import torch

import rollmesh


def my_loss(logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """A soft clip: the gradient fades as the ratio leaves 1. Each tensor has one entry for each sampled token."""
    ratio = (logprobs - old_logprobs).exp()
    return -4 * torch.sigmoid(ratio - 1) * advantages


if __name__ == "__main__":
    run = rollmesh.train(sys.argv[1:], loss=my_loss)
    print(f"reward in the last step: {run.metrics[-1]['train/reward_mean']:.2f}")
