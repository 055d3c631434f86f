"""The policy loss. All tensors have one entry for each sampled token."""

import torch

from rollmesh.config.schema import AlgorithmConfig


def clipped_loss(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    entropy: torch.Tensor,
    config: AlgorithmConfig,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PPO's clipped surrogate less the entropy bonus, and where the clip was active."""
    # Beyond e^20 the ratio could overflow, and inf times a zero advantage is NaN.
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    clipped = bounded * advantages < ratio * advantages
    loss = -torch.where(clipped, bounded, ratio) * advantages
    return loss - config.entropy_coef * entropy, clipped
