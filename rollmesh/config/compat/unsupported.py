"""Keys for what rollmesh does not do, and that would change what is learned.

Each is accepted with a value that asks for nothing new, so that a copy of verl's whole config resolves. Any other value
is refused, with the nearest remedy.
"""

from collections.abc import Callable
from typing import Any

from rollmesh.config.compat import dataset, objective, rules
from rollmesh.config.compat.rule import (
    ACTOR,
    MODEL,
    REF,
    ROLLOUT,
    Effect,
    Line,
    Rule,
    Settings,
    in_training,
    only,
    rule,
    to,
)
from rollmesh.config.schema import Integer, Name, Number, Positive, Whole
from rollmesh.errors import InputError

Section = dict[str, Any]

_AS_HERE = "with this value it asks for nothing that does not happen anyway"
_NO_BACKEND = (
    "there is no Megatron, VeOmni or other model engine. Start from an FSDP launch line; learner.backend is fsdp or "
    "deepspeed"
)
_NO_CORRECTION = (
    "verl's rollout correction is not translated. Its truncated weights for each token are algorithm.importance=all "
    "with algorithm.over_cap=clamp and algorithm.importance_cap. For its other forms, give a loss of your own, which "
    "may take rollout_logprobs"
)
_WHOLE = "replies are sampled from the whole distribution, so that the learner's log-probs match. Leave it out"
_OWN_MANAGER = "reward managers are not loaded. Give a reward function as custom_reward_function.path"
_NO_REWARD_MODEL = "there are no reward models. Call yours from a reward function, or give the task a judge"
_OWN_TOOLS = (
    "verl's tool files are not read. List plain functions under tasks.dataset.config.tools, or MCP servers under "
    "tasks.dataset.config.mcp"
)
_OWN_LOOP = "verl's agent loops are not loaded. Write the loop as an environment or an agent (docs/guides/own-agent.md)"
_ASYNCHRONOUS = "verl's asynchronous trainers do not exist here. Leave it out, and set rollout.max_staleness"
_AS_IT_IS = "the model, its tokenizer and its template are loaded from model.path as they are"
_CHANGED_COPY = f"{_AS_IT_IS}. Save a copy with this change, and give its folder as the model's path"
_OTHER_ENV = "an environment reads its own data, and sets the turns and tools"


def _unless(harmless: Callable[[Any], Any], remedy: str, takes: Any = Any) -> Rule:
    def apply(value: Any, line: Line) -> Effect:
        if not harmless(value):
            raise InputError(remedy)
        return _AS_HERE

    return Rule(apply, takes)


def _among(values: tuple[Any, ...], remedy: str, takes: Any = Any) -> Rule:
    return _unless(values.__contains__, remedy, takes)


def _off(remedy: str) -> Rule:
    return _among((False,), remedy, bool)


def _empty(remedy: str) -> Rule:
    return _unless(lambda value: not value, remedy)


def _without(switches: str, remedy: str) -> Rule:
    """A section that does nothing unless one of these keys in it is set."""
    return _unless(lambda section: not any(section.get(name) for name in switches.split()), remedy, Section)


def _on_rows(inner: Rule) -> Rule:
    """VAGEN and GRL fill these keys with their own plumbing, which an environment here replaces."""
    return only(inner, dataset.played, _OTHER_ENV)


def _with_tools(inner: Rule) -> Rule:
    return only(inner, dataset.has_tools, "no data set is given tools")


def _each(keys: str, one: Rule) -> dict[str, Rule]:
    return dict.fromkeys(keys.split(), one)


@rule(Name)
def _strategy(name: str, line: Line) -> Effect:
    if name not in ("fsdp", "fsdp2"):
        raise InputError(_NO_BACKEND)
    return {"learner.backend": "fsdp"}


@rule(bool, late=True)
def _shuffle(on: bool, line: Line) -> Effect:
    if not (on or line.grl):
        raise InputError(
            "rows are always shuffled, by run.seed. Leave it out; for a curriculum, train on the parts in turn with "
            "run.init_from"
        )
    return "a task's items come in an order that run.seed shuffles"


def _models_own(path_of: Callable[[Line], str]) -> Rule:
    def apply(path: str, line: Line) -> Effect:
        if path not in (path_of(line), line.config.model.path, line.get(f"{MODEL}.path")):
            raise InputError(_CHANGED_COPY)
        return _AS_IT_IS

    return Rule(apply, Name, late=True)


def _changes_nothing(overrides: Section) -> bool:
    """Kernels only change the speed, and the learner never drops out."""
    return all(
        _changes_nothing(value)
        if isinstance(value, dict)
        else name.endswith("attn_implementation") or (name.endswith(("dropout", "pdrop")) and not value)
        for name, value in overrides.items()
    )


@rule(Section)
def _optimizer_arguments(arguments: Section, line: Line) -> Effect:
    speed = ("fused", "foreach", "offload", "overlap", "precision")
    for name in arguments:
        if name != "eps" and not any(word in name for word in speed):
            raise InputError(f"the optimizer is plain AdamW, and takes no {name}. Its settings are under optim")
    return {"optim.eps": arguments["eps"]} if "eps" in arguments else "it tunes the speed of verl's optimizer"


@rule(bool, late=True)
def _critic_switch(on: bool, line: Line) -> Effect:
    if rules.has_critic(line) and not on:
        raise InputError("PPO needs its critic. Leave it out, or choose algorithm.adv_estimator=reinforce_plus_plus")
    return "the algorithm decides whether there is a critic"


def _shared(policy_key: str, takes: Any, ours: Callable[[Line], Any] | None = None) -> Rule:
    """A setting of the critic's that has to be the policy's. `ours` gives that where the line does not."""

    def apply(value: Any, line: Line) -> Effect:
        policys = line.get(policy_key, ours(line) if ours else None)
        if rules.has_critic(line) and value != policys:
            raise InputError(f"the critic shares this setting with the policy. Give {policy_key} the same value")
        return "the critic shares this setting with the policy"

    return Rule(apply, takes, late=True)


def _setting(key: str) -> Callable[[Line], Any]:
    section, name = key.split(".")
    return lambda line: getattr(getattr(line.config, section), name)


def _shared_as(policy_key: str, ours: str) -> Rule:
    return _shared(policy_key, to(ours).takes, _setting(ours))


def _of_critic(inner: Rule) -> Rule:
    return only(inner, rules.has_critic, rules.NO_CRITIC)


def _model_rules(section: str, path_of: Callable[[Line], str]) -> dict[str, Rule]:
    return {
        **_each(f"{section}.tokenizer_path {section}.hf_config_path", _models_own(path_of)),
        f"{section}.custom_chat_template": _empty(_CHANGED_COPY),
        f"{section}.override_config": _unless(_changes_nothing, _CHANGED_COPY, Section),
        f"{section}.external_lib": _empty("no code is imported for a model: it has to be one that Transformers knows"),
        f"{section}.exclude_modules": only(
            _empty("layers cannot be excluded. List those to adapt in model.lora_targets, or leave it out"),
            lambda line: line.config.model.lora_rank,
            rules.NO_LORA,
        ),
        f"{section}.lora_adapter_path": _empty(
            "adapters of other trainers are not loaded. Merge them into the model, or start from a rollmesh run with "
            "run.init_from"
        ),
        f"{section}.lora": _without(
            "rank adapter_path", "these are the adapters of verl's Megatron engine. Give model.lora_rank and lora_alpha"
        ),
        f"{section}.mtp": _without("enable_train", "multi-token prediction heads are not trained. Leave it out"),
    }


def _optimizer_rules(section: str) -> dict[str, Rule]:
    schedule = "the schedule spans the run, and is set by optim.decay and optim.min_lr_ratio. Leave it out"
    return {
        f"{section}.optimizer": _among(("AdamW", "adamw", "adam"), "the optimizer is always AdamW. Leave it out"),
        f"{section}.num_cycles": _among((0.5,), schedule, Number),
        f"{section}.lr_decay_style": _among(("constant",), schedule),
        **_each(f"{section}.lr_decay_steps {section}.min_lr", _empty(schedule)),
    }


def _critic_rules() -> dict[str, Rule]:
    own = _model_rules("critic.model", lambda line: line.config.critic.path or line.config.model.path)
    own |= _optimizer_rules("critic.optim")
    own["critic.optim.override_optimizer_config"] = _empty("the critic's optimizer has the policy's settings")
    optim = f"{ACTOR}.optim"
    return {key: _of_critic(value) for key, value in own.items()} | {
        "critic.enable": _critic_switch,
        "critic.ppo_mini_batch_size": _shared(f"{ACTOR}.ppo_mini_batch_size", Whole),
        "critic.ppo_epochs": _shared_as(f"{ACTOR}.ppo_epochs", "algorithm.epochs"),
        "critic.grad_clip": _shared_as(f"{ACTOR}.grad_clip", "optim.grad_clip"),
        "critic.loss_agg_mode": _shared(f"{ACTOR}.loss_agg_mode", Name, lambda _: "token-mean"),
        "critic.loss_scale_factor": _shared(f"{ACTOR}.loss_scale_factor", Positive),
        "critic.optim.betas": _shared_as(f"{optim}.betas", "optim.betas"),
        "critic.optim.weight_decay": _shared_as(f"{optim}.weight_decay", "optim.weight_decay"),
        "critic.optim.clip_grad": _shared_as(f"{optim}.clip_grad", "optim.grad_clip"),
        "critic.optim.min_lr_ratio": _shared_as(f"{optim}.min_lr_ratio", "optim.min_lr_ratio"),
        "critic.optim.lr_warmup_steps": _shared(f"{optim}.lr_warmup_steps", Integer, lambda _: -1),
        "critic.optim.lr_warmup_steps_ratio": _shared(f"{optim}.lr_warmup_steps_ratio", Number, lambda _: 0),
        "critic.optim.warmup_style": _shared(f"{optim}.warmup_style", Name, lambda _: "constant"),
        "critic.optim.lr_scheduler_type": _shared(f"{optim}.lr_scheduler_type", Name, lambda _: "constant"),
        "critic.model.lora_rank": _shared_as(f"{MODEL}.lora_rank", "model.lora_rank"),
        "critic.model.lora_alpha": only(
            _shared_as(f"{MODEL}.lora_alpha", "model.lora_alpha"), _setting("model.lora_rank"), rules.NO_LORA
        ),
        "critic.model.target_modules": only(
            _shared(f"{MODEL}.target_modules", rules.lora_targets.takes, lambda _: ["all-linear"]),
            _setting("model.lora_rank"),
            rules.NO_LORA,
        ),
    }


@rule(Name)
def _resume_mode(mode: str, line: Line) -> Effect:
    if mode == "resume_path":
        raise InputError("verl's checkpoints are not read. Give a rollmesh run or checkpoint as run.init_from")
    return "a run always resumes from its own folder; name a new run.dir to start again"


@rule(Name | Section)
def _top_level_manager(value: str | Section, line: Line) -> Effect:
    given: Settings = value if isinstance(value, dict) else {"name": value}
    if given.get("source", "register") != "register":
        raise InputError(_OWN_MANAGER)
    return objective.manager.apply(given.get("name", "naive"), line)


_ENGINES = " ".join(f"{part}.{name}" for part in (ACTOR, REF, "critic") for name in ("megatron", "veomni", "engine"))

_OF_TRAINING: dict[str, Rule] = {
    # Engines and trainers
    f"{ACTOR}.strategy": _strategy,
    **_each(f"model_engine {ACTOR}.model_engine", _among(("dp",), _NO_BACKEND)),
    **_each(f"{_ENGINES} {ACTOR}.torchtitan {REF}.torchtitan critic.torchtitan", _empty(_NO_BACKEND)),
    f"actor@{ACTOR}": _among(("dp_actor",), _NO_BACKEND),
    "async_training": _empty(_ASYNCHRONOUS),
    "rollout.total_rollout_steps": _empty(_ASYNCHRONOUS),
    "trainer.v1.trainer_mode": _among(("sync",), _ASYNCHRONOUS),
    "trainer.v1.sampler.custom_sampler": _without(
        "path", "verl's samplers are not loaded. The filter section chooses the groups to train on"
    ),
    "trainer.resume_mode": _resume_mode,
    "distillation": _without("enabled", "verl's distillation keys are not read. Give the teacher as teacher.path"),
    # Rows
    "data.shuffle": _shuffle,
    "data.train_max_samples": _on_rows(
        _unless(lambda count: count <= 0, "every row is trained on. Give a smaller file, or limit run.steps", Integer)
    ),
    "data.sampler": _on_rows(
        _without("class_path", "samplers are not loaded: rows are shuffled, and a task's select narrows them")
    ),
    "data.datagen": _on_rows(_without("path", "data generators are not loaded. Write one as an environment")),
    # Sampling
    f"{ROLLOUT}.top_p": _among((1,), _WHOLE, Number),
    f"{ROLLOUT}.top_k": _among((-1, 0), _WHOLE, Integer),
    f"{ROLLOUT}.repetition_penalty": _among((1,), _WHOLE, Number),
    f"{ROLLOUT}.do_sample": _among((True,), _WHOLE, bool),
    f"{ROLLOUT}.ignore_eos": _off("a reply always ends at its stop token. Leave it out"),
    "data.min_response_length": _empty("a reply always ends at its stop token. Leave it out"),
    f"{ROLLOUT}.over_sample_rate": _among(
        (0,), "slow replies are never aborted. rollout.max_staleness lets training go on beside them", Number
    ),
    f"{ROLLOUT}.quantization": _empty("the sampler has the learner's weights, and cannot be quantized alone"),
    f"{ROLLOUT}.skip_rollout": _off("stored rollouts are not replayed. Leave it out"),
    **_each(
        "skip.rollout skip.rollout_tq skip.async_rollout",
        _without("enable", "stored rollouts are not replayed. Leave it out"),
    ),
    # The models
    f"{REF}.model": _without("path", "the reference policy is always model.path, as it was loaded"),
    f"{ACTOR}.use_ref": only(
        _among((True,), "KL needs the reference policy. To do without both, set kl.coef=0", bool),
        lambda line: rules.kl_in_loss(line) or rules.kl_in_reward(line),
        "the reference policy is loaded only when kl.coef is above 0",
    ),
    **_each(
        f"{ACTOR}.qat {ACTOR}.fsdp_config.qat {ROLLOUT}.qat",
        _without("enable", "there is no quantization-aware training. model.quantization trains LoRA over 4 bits"),
    ),
    f"{ACTOR}.router_replay": _unless(
        lambda section: section.get("mode", "disabled") == "disabled",
        "the sampler's choice of experts is not replayed. Leave it out",
        Section,
    ),
    # The objective
    **_each(
        f"algorithm.rollout_correction {ACTOR}.policy_loss.rollout_correction",
        _without("rollout_is rollout_rs bypass_mode rollout_token_veto_threshold", _NO_CORRECTION),
    ),
    f"{ACTOR}.tis_imp_ratio_cap": _unless(lambda cap: cap <= 0, _NO_CORRECTION, Number),
    "algorithm.use_pf_ppo": _off("episodes are not resampled by their reward. filter.keep trains on a share of groups"),
    "algorithm.kl_ctrl.type": only(
        _among(("fixed",), "the KL coefficient is always fixed. Leave it out"),
        lambda line: rules.kl_in_reward(line) and line.get("algorithm.kl_ctrl.kl_coef") != 0,
        "KL is not in the reward",
    ),
    "algorithm.gigpo.enable_similarity": _off("GiGPO groups turns by equal observations, and not by similar ones"),
    "filter.enable": _off(
        "VAGEN's filters do not exist here. Leave it out; filter.keep trains on the groups whose rewards vary most"
    ),
    # The optimizer and the critic
    **_optimizer_rules(f"{ACTOR}.optim"),
    f"{ACTOR}.optim.override_optimizer_config": _optimizer_arguments,
    **_critic_rules(),
}

RULES: dict[str, Rule] = {
    **in_training(_OF_TRAINING),
    # Data
    "data.custom_cls": _on_rows(
        _without("path", "data set classes are not loaded. Write the rows that it would give to a file")
    ),
    "data.video_key": _on_rows(_among(("videos",), "a prompt may hold text and images, and no video")),
    "data.audio_key": _on_rows(_among(("audios",), "a prompt may hold text and images, and no audio")),
    "data.tokenizer": _models_own(_setting("model.path")),
    # Turns and tools
    **_each(
        f"data.tool_config_path data.function_tool_path {ROLLOUT}.multi_turn.tool_config_path "
        f"{ROLLOUT}.multi_turn.function_tool_path",
        _on_rows(_empty(_OWN_TOOLS)),
    ),
    f"{ROLLOUT}.multi_turn.interaction_config_path": _on_rows(
        _empty("verl's interactions are not loaded. Write one as an environment (docs/guides/own-environment.md)")
    ),
    f"{ROLLOUT}.multi_turn.max_parallel_calls": _with_tools(
        _empty("the calls of a reply are run in order, with no such limit. Leave it out")
    ),
    f"{ROLLOUT}.multi_turn.max_tool_response_length": _with_tools(
        _empty("a tool's result is not cut to a length. Shorten it in the tool, and leave this key out")
    ),
    f"{ROLLOUT}.agent.agent_loop_config_path": _on_rows(_empty(_OWN_LOOP)),
    f"{ROLLOUT}.agent.default_agent_loop": _on_rows(_among(("single_turn_agent", "tool_agent"), _OWN_LOOP)),
    f"{ROLLOUT}.agent.agent_loop_manager_class": _on_rows(_empty(_OWN_LOOP)),
    "trainer.concat_multi_turn": _among(
        (True,),
        "a turn always sees the turns before it. An agent that sends each turn alone can be trained as it is "
        "(docs/guides/own-agent.md)",
        bool,
    ),
    "rollout.truncation": _among(
        ("left", "error"), "only the oldest turns can be dropped, with a task's truncation: left"
    ),
    # The model
    **_model_rules(MODEL, _setting("model.path")),
    # Rewards
    "reward_model.enable": _off(_NO_REWARD_MODEL),
    "reward.reward_model": _without("enable", _NO_REWARD_MODEL),
    "reward_manager": _top_level_manager,
    **_each("reward.reward_manager.source reward_model.reward_loop_source", _among(("register",), _OWN_MANAGER)),
    **_each(
        "sandbox_fusion reward.sandbox_fusion reward_model.sandbox_fusion",
        _without("url", "verl's built-in scorers do not exist here. Call the sandbox from a reward function"),
    ),
}
