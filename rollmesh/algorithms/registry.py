"""Finds the advantage estimator and the loss that a config names, built in or a user's, and loads both kinds alike."""

from collections.abc import Callable
from typing import Any

from rollmesh.algorithms import distill, gigpo, grpo, ppo, reinforce, rloo
from rollmesh.algorithms.settings import LossSettings
from rollmesh.config import Config
from rollmesh.config.combinations import changed_keys
from rollmesh.config.schema import AlgorithmConfig, is_users
from rollmesh.errors import InputError
from rollmesh.utils.functions import Function

ESTIMATORS: dict[str, Callable[..., Any]] = {
    "grpo": grpo.compute_advantages,
    "gigpo": gigpo.compute_advantages,
    "ppo": ppo.compute_advantages,
    "rloo": rloo.compute_advantages,
    "reinforce_pp": reinforce.compute_advantages,
    "reinforce_pp_baseline": reinforce.compute_advantages_with_baseline,
    "distill": distill.compute_advantages,
    "sft": distill.compute_advantages,  # it plays nothing
}
LOSSES = {  # by name, because they import torch and the driver does without it
    "clip": "rollmesh.algorithms.policy_losses:clip",
    "gspo": "rollmesh.algorithms.policy_losses:gspo",
    "cispo": "rollmesh.algorithms.policy_losses:cispo",
}

ESTIMATOR_INPUTS = "groups", "config", "scored"
LOSS_INPUTS = (
    "logprobs",
    "old_logprobs",
    "rollout_logprobs",
    "ref_logprobs",
    "advantages",
    "entropy",
    "episode",
    "algorithm",
)

_ESTIMATOR_KEYS = (
    "reward.normalize",
    "reward.grouping",
    "reward.per_turn",
    "algorithm.scale_by_std",
    "algorithm.gamma",
    "algorithm.lam",
    "algorithm.whiten",
    "algorithm.step_weight",
)
_CLIP_KEYS = "algorithm.clip_low", "algorithm.clip_high", "algorithm.dual_clip"
_IMPORTANCE_KEYS = "algorithm.importance_cap", "algorithm.over_cap"


def find_estimator(algorithm: AlgorithmConfig) -> Function:
    name = algorithm.name
    if built_in := ESTIMATORS.get(name):
        name = f"{built_in.__module__}:{built_in.__name__}"
    return _find(name, "advantage function", ESTIMATOR_INPUTS)


def find_loss(algorithm: AlgorithmConfig) -> Function:
    return _find(LOSSES.get(algorithm.loss, algorithm.loss), "loss", LOSS_INPUTS)


def needs_reference(config: LossSettings) -> bool:
    """A loss has to name `ref_logprobs`: `**kwargs` alone is no reason to load a second model."""
    if config.kl.coef:
        return True
    return is_users(config.algorithm.loss) and "ref_logprobs" in find_loss(config.algorithm).parameters


def check(config: Config) -> None:
    """Refuse a user's function that cannot work, or that would leave a changed key without effect."""
    if is_users(config.algorithm.name):
        estimator = find_estimator(config.algorithm)
        if "config" not in estimator.parameters:
            _refuse_changed(config, _ESTIMATOR_KEYS, f"{estimator.title} has no parameter `config` to read it from")
    if is_users(config.algorithm.loss):
        from rollmesh.algorithms.loss import try_out

        loss = find_loss(config.algorithm)
        if "algorithm" not in loss.parameters:
            _refuse_changed(config, _CLIP_KEYS, f"{loss.title} has no parameter `algorithm` to read it from")
        if "rollout_logprobs" in loss.parameters and "algorithm" not in loss.parameters:
            reason = f"{loss.title} takes rollout_logprobs, and so weighs stale tokens itself"
            _refuse_changed(config, _IMPORTANCE_KEYS, reason)
        try_out(loss, config)


def _find(name: str, role: str, inputs: tuple[str, ...]) -> Function:
    function = Function(name, role)
    function.check(inputs)
    if function.is_async:
        raise InputError(f"{function.title} is async, and should be a plain function")
    return function


def _refuse_changed(config: Config, keys: tuple[str, ...], reason: str) -> None:
    for key in changed_keys(config, keys):
        raise InputError(f"{key} would have no effect: {reason}")
