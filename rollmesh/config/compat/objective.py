"""The rules for verl's advantage estimators and losses, and for DAPO's filter and length penalty."""

import math
from typing import Any

from rollmesh.config.compat import dataset
from rollmesh.config.compat.rule import ACTOR, Effect, Line, Rule, Settings, choice, ignored, rule, to
from rollmesh.config.schema import Count, Integer, Name, NonNegative, Whole
from rollmesh.errors import InputError

LOSS_MODE = f"{ACTOR}.policy_loss.loss_mode"
FILTER = "algorithm.filter_groups"
MANAGER_KEYS = ("reward.reward_manager.name", "reward_model.reward_manager")

UNLIMITED_BATCHES = 1000
"""Stands for verl's "no limit" on the batches of one step."""

_ESTIMATORS = {
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "gae": "ppo",
    "no_concat_gae": "ppo",
    "gigpo": "gigpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
_LOSSES = {"vanilla": "clip", "gspo": "gspo", "cispo": "cispo"}
_MEANS = {
    "token-mean": "token",
    "seq-mean-token-mean": "sequence",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}
# Beside DAPO's penalty, these differ only in where the reward function runs and how many replies it is given.
_MANAGERS = "naive", "dapo", "prime", "batch", "remote"
_TURN_AS_SEQUENCE = (
    "a sequence is a turn in verl-agent, and an episode here. To train on episodes, give algorithm.loss and "
    "algorithm.loss_mean in its place"
)
_NO_FILTER = "filter_groups.enable is off"
_BUFFERS = (
    "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.reward_kwargs.overlong_buffer_cfg",
    "reward_model.overlong_buffer",
)
_LIMITS = "reward.reward_kwargs.max_resp_len", "reward_model.reward_kwargs.max_resp_len"


def _built_in(name: str, known: dict[str, str], kind: str, ours: str) -> str:
    if name not in known:
        raise InputError(
            f"the {kind} {name} is not built in. Choose one of {', '.join(known)}, or give your own as "
            f"{ours}=module:function"
        )
    return known[name]


@rule(Name)
def estimator(name: str, line: Line) -> Effect:
    ours = _built_in(name, _ESTIMATORS, "estimator", "algorithm.name")
    return {"algorithm.name": ours, "critic.kind": "separate"} if ours == "ppo" else {"algorithm.name": ours}


@rule(bool, late=True)
def scale_by_std(on: bool, line: Line) -> Effect:
    if line.verl_agent and line.config.algorithm.name == "gigpo":
        return "under gigpo, algorithm.gigpo.mode decides"
    return {"algorithm.scale_by_std": on}


def check_discounts(line: Line) -> None:
    """`gamma` and `lam` are our keys too, so no rule sees them. A data set's single turn would leave them idle."""
    algorithm = line.config.algorithm
    if not (line.training and "algorithm.adv_estimator" in line.values and dataset.present(line)):
        return
    for name in {"ppo": ("gamma", "lam"), "reinforce_pp": ("gamma",)}.get(algorithm.name, ()):
        if getattr(algorithm, name) != 1:
            raise InputError(
                f"algorithm.{name}: verl discounts from token to token, and rollmesh from turn to turn. Set it to 1, "
                f"or give algorithm.name={algorithm.name} in place of adv_estimator to discount by turn"
            )


@rule(Name)
def loss_mode(name: str, line: Line) -> Effect:
    settings: Settings = {"algorithm.loss": _built_in(name, _LOSSES, "loss", "algorithm.loss")}
    if name == "gspo" and line.verl_agent:
        raise InputError(_TURN_AS_SEQUENCE)
    if name == "gspo" and not line.own("algorithm.loss_mean"):
        settings["algorithm.loss_mean"] = "sequence"
    return settings


@rule(choice("algorithm.loss_mean", _MEANS).takes)
def loss_mean(mode: str, line: Line) -> Effect:
    if line.get(LOSS_MODE) == "gspo" and _MEANS[mode] != "sequence":
        return "verl's GSPO takes each sequence's mean whatever this says; algorithm.loss_mean chooses another"
    if line.verl_agent and _MEANS[mode] != "token":
        raise InputError(_TURN_AS_SEQUENCE)
    return {"algorithm.loss_mean": _MEANS[mode]}


@rule(bool)
def filter_switch(on: bool, line: Line) -> Effect:
    if not on:
        return {"filter.drop_equal": False, "filter.refill": 0}
    limited = line.get(f"{FILTER}.max_num_gen_batches", 0) > 0
    if limited or line.own("filter.refill"):
        return {"filter.drop_equal": True}
    return {"filter.drop_equal": True, "filter.refill": UNLIMITED_BATCHES - 1}


def _filters(line: Line) -> bool:
    return line.get(f"{FILTER}.enable", False)


@rule(Name)
def filter_metric(name: str, line: Line) -> Effect:
    if not _filters(line):
        return _NO_FILTER
    if name == "score":  # what the function returned, before any penalty, is the component that bears its name
        return {"filter.metric": dataset.reward_name(line) or "reward"}
    return {"filter.metric": "reward" if name in ("seq_reward", "seq_final_reward") else name}


@rule(Integer)
def filter_batches(batches: int, line: Line) -> Effect:
    if not _filters(line):
        return _NO_FILTER
    if batches <= 0:
        return {}
    # verl counts batches of gen_batch_size with the first, and we count further ones of the training size.
    trained = line.get("data.train_batch_size", 1)
    played = batches * line.get("data.gen_batch_size", trained)
    return {"filter.refill": math.ceil(played / trained) - 1}


@rule(Count)
def generation_batch(prompts: int, line: Line) -> Effect:
    trained = line.get("data.train_batch_size")
    if trained is None:
        raise InputError("needs data.train_batch_size, the prompts that a step trains on")
    if _filters(line):
        limited = line.get(f"{FILTER}.max_num_gen_batches", 0) > 0
        return {} if limited else "a step plays further groups until its batch is full"
    if prompts != trained:
        raise InputError(
            "without filter_groups, some of verl's trainers take this for the batch, and others "
            "data.train_batch_size. Give that key alone"
        )
    return "it equals data.train_batch_size"


@rule(Name)
def manager(name: str, line: Line) -> Effect:
    if name not in _MANAGERS:
        raise InputError(
            f"the reward manager {name} does not exist here. Put what it computes into a reward function, and give "
            "that as custom_reward_function.path"
        )
    return {} if name == "dapo" and _idle_buffer(line) is None else "the task calls its own reward functions"


def _of_buffer(line: Line, name: str) -> Any:
    return line.latest([f"{section}.{name}" for section in _BUFFERS])


def _idle_buffer(line: Line) -> str | None:
    """Why there is no length penalty. DAPO's own entry point names its manager, so a line need not."""
    if not _of_buffer(line, "enable"):
        return "the overlong buffer is not enabled"
    if (name := line.latest(MANAGER_KEYS)) not in (None, "dapo"):
        return f"only the dapo reward manager penalises length, and this is {name}"
    return None


@rule(bool)
def _buffer_switch(on: bool, line: Line) -> Effect:
    if not on:
        return {"reward.overlong_buffer": 0}
    if reason := _idle_buffer(line):
        return reason
    if not (_of_buffer(line, "len") or line.own("reward.overlong_buffer")):
        raise InputError("needs len beside it, the tokens below the limit at which the penalty starts")
    return {}


def _in_buffer(ours: str, takes: Any) -> Rule:
    return Rule(lambda value, line: _idle_buffer(line) or {ours: value}, takes)


def _under(ours: str, value: str, inner: Rule, otherwise: str) -> Rule:
    """Only where this key of our `algorithm` section has this value."""

    def apply(given: Any, line: Line) -> Effect:
        return inner.apply(given, line) if getattr(line.config.algorithm, ours) == value else otherwise

    return Rule(apply, inner.takes, late=True)


RULES: dict[str, Rule] = {
    "algorithm.adv_estimator": estimator,
    LOSS_MODE: loss_mode,
    f"{ACTOR}.loss_agg_mode": loss_mean,
    f"{ACTOR}.loss_scale_factor": _under(
        "loss_mean", "constant", to("algorithm.loss_scale"), "it is for loss_agg_mode=seq-mean-token-sum-norm"
    ),
    f"{ACTOR}.clip_ratio_c": _under(
        "loss", "clip", to("algorithm.dual_clip"), "verl has a dual clip in its vanilla loss alone"
    ),
    f"{FILTER}.enable": filter_switch,
    f"{FILTER}.metric": filter_metric,
    f"{FILTER}.max_num_gen_batches": filter_batches,
    "data.gen_batch_size": generation_batch,
    **dict.fromkeys(MANAGER_KEYS, manager),
    **dict.fromkeys(_LIMITS, _in_buffer("reward.overlong_limit", Count)),
    **{
        f"{section}.{name}": part
        for section in _BUFFERS
        for name, part in {
            "enable": _buffer_switch,
            "len": _in_buffer("reward.overlong_buffer", Whole),
            "penalty_factor": _in_buffer("reward.overlong_factor", NonNegative),
            "log": ignored("it only adds a figure to verl's logs"),
        }.items()
    },
    # verl-agent
    "algorithm.gigpo.step_advantage_w": to("algorithm.step_weight"),
    "algorithm.gigpo.mode": _under(
        "name",
        "gigpo",
        choice("algorithm.scale_by_std", {"mean_norm": False, "mean_std_norm": True}),
        "it is for gigpo",
    ),
}
