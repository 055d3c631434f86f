"""The built-in policy losses. Like a user's, each takes tensors by name and returns a loss for each token."""

import torch
from torch import Tensor

from rollmesh.config.schema import AlgorithmConfig


def clip(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, algorithm: AlgorithmConfig) -> Tensor:
    """PPO's clipped surrogate."""
    return -_clipped(_token_ratio(logprobs, old_logprobs), advantages, algorithm) * advantages


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, episode: Tensor, algorithm: AlgorithmConfig
) -> Tensor:
    """GSPO: the same, with the geometric mean of an episode's ratios in place of each token's own."""
    return -_clipped(_episode_ratio(logprobs, old_logprobs, episode), advantages, algorithm) * advantages


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, algorithm: AlgorithmConfig) -> Tensor:
    """CISPO: the clipped ratio only weighs the policy gradient, so no token loses its gradient."""
    return -_bounded(_token_ratio(logprobs, old_logprobs), algorithm).detach() * advantages * logprobs


@torch.no_grad()
def clipped_tokens(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, episode: Tensor, algorithm: AlgorithmConfig
) -> Tensor:
    """Where the built-in loss that `algorithm` names took a bound in place of the ratio."""
    if algorithm.loss == "gspo":
        ratio = _episode_ratio(logprobs, old_logprobs, episode)
    else:
        ratio = _token_ratio(logprobs, old_logprobs)
    used = _bounded(ratio, algorithm) if algorithm.loss == "cispo" else _clipped(ratio, advantages, algorithm)
    return (used != ratio) & (advantages != 0)


def _token_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    # Beyond e^20 the ratio could overflow, and inf times a zero advantage is NaN.
    return (logprobs - old_logprobs).clamp(max=20).exp()


def _episode_ratio(logprobs: Tensor, old_logprobs: Tensor, episode: Tensor) -> Tensor:
    """Its value is the episode's, and its gradient reaches the token's own log-prob alone."""
    _, owner, lengths = episode.unique(return_inverse=True, return_counts=True)
    sums = logprobs.new_zeros(len(lengths)).index_add(0, owner, (logprobs - old_logprobs).detach())
    return ((sums / lengths)[owner] + (logprobs - logprobs.detach())).clamp(max=10).exp()


def _bounded(ratio: Tensor, algorithm: AlgorithmConfig) -> Tensor:
    return ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)


def _clipped(ratio: Tensor, advantages: Tensor, algorithm: AlgorithmConfig) -> Tensor:
    """The bound where that is the worse of the two for the policy, and else the ratio."""
    bounded = _bounded(ratio, algorithm)
    ratio = torch.where(bounded * advantages < ratio * advantages, bounded, ratio)
    if algorithm.dual_clip:
        ratio = torch.where(advantages < 0, ratio.clamp(max=algorithm.dual_clip), ratio)
    return ratio
