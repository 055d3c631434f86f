"""The losses. All tensors have one entry for each sampled token."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rollmesh.config.schema import AlgorithmConfig, KlConfig
from rollmesh.types import Sample


@dataclass(frozen=True)
class Terms:
    """What the losses need to know about tokens. `share` is a token's part in its mini-batch's mean."""

    share: torch.Tensor
    advantage: torch.Tensor
    behaviour: torch.Tensor
    reference: torch.Tensor
    value: torch.Tensor
    target: torch.Tensor
    stale: torch.Tensor
    trained: torch.Tensor

    @classmethod
    def of(cls, samples: Sequence[Sample], minibatch: Sequence[Sample], mean: str, device: torch.device) -> "Terms":
        """The tokens of `samples`, in order. The mean is over all of `minibatch`, by "token" or by "sequence"."""
        lengths: Counter[tuple[int, int]] = Counter()
        for one in minibatch:
            lengths[one.group, one.episode] += len(one.sampled)
        tokens = lengths.total()

        def columns(one: Sample) -> np.ndarray:
            count = tokens if mean == "token" else len(lengths) * lengths[one.group, one.episode]
            known = one.reading.reference or 0, one.reading.values or 0, one.returns or 0
            values = 0 if one.probe else 1 / count, one.advantage, one.logprobs, *known, one.stale, not one.probe
            return np.stack([np.broadcast_to(np.asarray(value, np.float32), len(one.sampled)) for value in values])

        table = torch.from_numpy(np.concatenate([np.zeros((8, 0), np.float32), *map(columns, samples)], 1)).to(device)
        return cls(*table[:6], *table[6:].bool())

    def __getitem__(self, places: torch.Tensor) -> "Terms":
        return Terms(*(column[places] for column in vars(self).values()))


def policy_loss(
    logprobs: torch.Tensor,
    anchors: torch.Tensor,
    entropy: torch.Tensor,
    terms: Terms,
    config: AlgorithmConfig,
    kl: KlConfig,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The decoupled loss, less the entropy bonus and plus the KL penalty; and where the clip was active.

    The ratio is clipped around `anchors`, the policy as it was before this batch. The step from the weights that
    sampled a stale token to that policy is an importance weight.
    """
    # Beyond e^20 the ratio could overflow, and inf times a zero advantage is NaN.
    ratio = (logprobs - anchors).clamp(max=20).exp()
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    clipped = bounded * terms.advantage < ratio * terms.advantage
    weight, _ = importance(anchors, terms, config)
    loss = -weight * torch.where(clipped, bounded, ratio) * terms.advantage - config.entropy_coef * entropy
    if kl.coef and kl.where == "loss":
        loss = loss + kl.coef * divergence(logprobs, terms.reference, kl)
    return loss, clipped


def importance(anchors: torch.Tensor, terms: Terms, config: AlgorithmConfig) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's weight, and whether it was over the cap."""
    weight = torch.where(terms.stale, (anchors - terms.behaviour).exp(), 1.0)
    over = weight > config.importance_cap
    return weight.masked_fill(over, 0.0 if config.over_cap == "mask" else config.importance_cap), over


def divergence(logprobs: torch.Tensor, reference: torch.Tensor, config: KlConfig) -> torch.Tensor:
    if config.estimator == "kl":
        return logprobs - reference
    difference = (reference - logprobs).clamp(-20, 20)  # both ends lie in the flat part, and e^d must stay finite
    return (difference.expm1() - difference).clamp(max=10)


def value_loss(values: torch.Tensor, terms: Terms, clip: float | None) -> torch.Tensor:
    error = (values - terms.target).square()
    if clip:
        error = error.maximum((terms.value + (values - terms.value).clamp(-clip, clip) - terms.target).square())
    return error / 2
