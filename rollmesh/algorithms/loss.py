"""The learner's objective, around the policy loss that the config names. Tensors have one entry for each token."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rollmesh.algorithms.policy_losses import clipped_tokens
from rollmesh.algorithms.registry import find_loss
from rollmesh.algorithms.settings import LossSettings
from rollmesh.config.schema import AlgorithmConfig, KlConfig, is_users
from rollmesh.errors import InputError, RunError
from rollmesh.types import ForwardResult, Sample
from rollmesh.utils.functions import Function
from rollmesh.utils.redaction import describe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LossInputs:
    """What the losses need to know about tokens. `weight` is a token's part in its mini-batch's mean.

    `episode` numbers the mini-batch's episodes from 0. Tokens that are `weighed` get an importance weight; by default
    those are the `stale` ones. A token that is imitated is not `trained`: its part in the mean is in `imitation`.
    """

    weight: torch.Tensor
    advantage: torch.Tensor
    rollout_logprobs: torch.Tensor
    reference: torch.Tensor
    value: torch.Tensor
    target: torch.Tensor
    stale: torch.Tensor
    trained: torch.Tensor
    episode: torch.Tensor | None = None
    weighed: torch.Tensor | None = None
    imitation: torch.Tensor | None = None

    @classmethod
    def of(
        cls, samples: Sequence[Sample], minibatch: Sequence[Sample], mean: str, device: torch.device, scale: float = 1.0
    ) -> "LossInputs":
        """The tokens of `samples`, in order. The mean is over all of `minibatch`, as in `algorithm.loss_mean`.

        `scale` is the further divisor of the mean "constant". Imitated tokens have a mean of their own.
        """
        played = _divisors([one for one in minibatch if not one.imitation], mean, scale)
        imitated = _divisors([one for one in minibatch if one.imitation], mean, scale)
        numbers = {key: number for number, key in enumerate(played)}

        def columns(one: Sample) -> np.ndarray:
            key, trained = (one.group, one.episode), not (one.probe or one.imitation)
            weights = 1 / played[key] if trained else 0, one.imitation and one.imitation / imitated[key]
            known = one.reading.reference or 0, one.reading.values or 0, one.returns or 0
            marks = one.stale, trained, numbers.get(key, 0)
            values = *weights, one.advantage, one.logprobs, *known, *marks
            return np.stack([np.broadcast_to(np.asarray(value, np.float32), len(one.sampled)) for value in values])

        table = torch.from_numpy(np.concatenate([np.zeros((10, 0), np.float32), *map(columns, samples)], 1)).to(device)
        weight, imitation, advantage, logprobs, reference, value, target, stale, trained, episode = table
        marks = stale.bool(), trained.bool(), episode.long()
        return cls(weight, advantage, logprobs, reference, value, target, *marks, imitation=imitation)

    def __getitem__(self, places: torch.Tensor) -> "LossInputs":
        return LossInputs(**{name: column[places] for name, column in vars(self).items() if column is not None})


def _divisors(samples: Sequence[Sample], mean: str, scale: float) -> dict[tuple[int, int], float]:
    """By group and episode: what the loss of each of its tokens is divided by."""
    lengths: Counter[tuple[int, int]] = Counter()
    for sample in samples:
        lengths[sample.group, sample.episode] += len(sample.sampled)
    if mean == "sequence":
        return {key: len(lengths) * length for key, length in lengths.items()}
    divisors = {"token": lengths.total(), "sequence_sum": len(lengths), "constant": len(lengths) * scale}
    return dict.fromkeys(lengths, divisors[mean])


@dataclass(frozen=True)
class TokenGradients:
    """Each token's loss and whether it was clipped; and the gradient of the mean loss by its log-prob and entropy."""

    losses: torch.Tensor
    clipped: torch.Tensor
    logprobs: torch.Tensor
    entropy: torch.Tensor


def policy_loss(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    entropy: torch.Tensor,
    terms: LossInputs,
    config: AlgorithmConfig,
    kl: KlConfig,
    function: Function | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The decoupled loss, less the entropy bonus and plus the KL penalty; and where a built-in loss clipped.

    The ratio is taken against `old_logprobs`, the policy as it was before this batch. The step to that policy from
    the sampler, with its older weights or its own rounding, is an importance weight. `function` is `config.loss`, if
    already loaded.
    """
    function = function or find_loss(config)
    episode = torch.zeros_like(old_logprobs, dtype=torch.long) if terms.episode is None else terms.episode
    tensors = {
        "logprobs": logprobs,
        "old_logprobs": old_logprobs,
        "rollout_logprobs": terms.rollout_logprobs,
        "advantages": terms.advantage,
        "entropy": entropy,
        "episode": episode,
    }
    if kl.coef or "ref_logprobs" in function.parameters:
        tensors["ref_logprobs"] = terms.reference
    loss = _call(function, tensors, config)
    if "rollout_logprobs" not in function.parameters:  # one that asks for them corrects for them itself
        loss = importance(old_logprobs, terms, config)[0] * loss
    loss = loss - config.entropy_coef * entropy
    if kl.coef and kl.where == "loss":
        loss = loss + kl.coef * divergence(logprobs, terms.reference, kl)
    if is_users(config.loss):
        return loss, torch.zeros_like(terms.stale)
    return loss, clipped_tokens(logprobs, old_logprobs, terms.advantage, episode, config)


def token_gradients(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    entropy: torch.Tensor,
    terms: LossInputs,
    config: LossSettings,
    function: Function,
    seed: int,
) -> TokenGradients:
    """Call the loss once on a whole mini-batch. Given one `seed`, a loss that draws random numbers repeats them.

    It is not shown the tokens that are imitated, which get zeros.
    """
    if not (own := terms.trained).all():
        whole = TokenGradients(*(torch.zeros_like(like) for like in (logprobs, own, logprobs, entropy)))
        if own.any():
            part = token_gradients(logprobs[own], old_logprobs[own], entropy[own], terms[own], config, function, seed)
            for name, column in vars(whole).items():
                column[own] = getattr(part, name)
        return whole
    leaves = logprobs.detach().requires_grad_(), entropy.detach().requires_grad_()
    with torch.enable_grad(), torch.random.fork_rng([logprobs.device] if logprobs.is_cuda else []):
        torch.default_generator.manual_seed(seed)
        if logprobs.is_cuda:
            torch.cuda.manual_seed(seed)
        losses, clipped = policy_loss(leaves[0], old_logprobs, leaves[1], terms, config.algorithm, config.kl, function)
        try:
            # The entropy bonus is in the graph even where its weight is 0, so a constant loss has a gradient too.
            gradients = torch.autograd.grad(losses @ terms.weight, leaves, materialize_grads=True)
        except RuntimeError as error:
            raise RunError(f"{function.title} cannot be differentiated: {describe(error)}") from error
    return TokenGradients(losses.detach(), clipped, *gradients)


def try_out(function: Function, config: LossSettings) -> None:
    """Refuse a loss that fails on a made-up mini-batch, or that returns the wrong shape for it."""
    samples = []
    for number in range(8):
        logprobs = tuple(np.linspace(-0.1, -3.0, 20 + 3 * number).tolist())
        advantage, reading = (number - 3.5) / 2, ForwardResult(reference=logprobs[::-1])
        samples.append(Sample((), (0,) * len(logprobs), logprobs, 1.0, advantage, 0, number, reading=reading))
    terms = LossInputs.of(samples, samples, "token", torch.device("cpu"))
    sampled = terms.rollout_logprobs
    try:
        token_gradients(0.9 * sampled, sampled, -sampled, terms, config, function, seed=0)
    except RunError as error:
        raise InputError(f"{error} (in a trial on the CPU, with {len(terms.weight)} made-up tokens)") from error


def _call(function: Function, tensors: dict[str, torch.Tensor], config: AlgorithmConfig) -> torch.Tensor:
    """The function gets copies, which it may change in place."""
    offered: dict[str, Any] = {name: tensor.clone() for name, tensor in tensors.items() if function.takes(name)}
    try:
        loss = function(offered | {"algorithm": config})
    except Exception as error:
        log.info("%s failed", function.title, exc_info=True)
        raise RunError(f"{function.title} failed: {describe(error)}") from error
    like = tensors["logprobs"]
    if not isinstance(loss, torch.Tensor) or loss.shape != like.shape:
        found = f"the shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise InputError(
            f"{function.title} returned {found}. It should return a tensor with a loss for each token, here of the "
            f"shape {tuple(like.shape)}; algorithm.loss_mean then takes their mean"
        )
    return loss.to(like)


def imitation_loss(logprobs: torch.Tensor, terms: LossInputs) -> torch.Tensor:
    """The weighted cross-entropy of demonstrations and replayed successes."""
    return logprobs.new_zeros(()) if terms.imitation is None else -logprobs @ terms.imitation


def importance(
    old_logprobs: torch.Tensor, terms: LossInputs, config: AlgorithmConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's weight, and whether it was over the cap."""
    weighed = terms.stale if terms.weighed is None else terms.weighed
    weight = torch.where(weighed, (old_logprobs - terms.rollout_logprobs).exp(), 1.0)
    over = weight > config.importance_cap
    return weight.masked_fill(over, 0.0 if config.over_cap == "mask" else config.importance_cap), over


def divergence(logprobs: torch.Tensor, reference: torch.Tensor, config: KlConfig) -> torch.Tensor:
    if config.estimator == "kl":
        return logprobs - reference
    difference = (reference - logprobs).clamp(-20, 20)  # both ends lie in the flat part, and e^d must stay finite
    return (difference.expm1() - difference).clamp(max=10)


def value_loss(values: torch.Tensor, terms: LossInputs, clip: float | None) -> torch.Tensor:
    error = (values - terms.target).square()
    if clip:
        error = error.maximum((terms.value + (values - terms.value).clamp(-clip, clip) - terms.target).square())
    return error / 2
