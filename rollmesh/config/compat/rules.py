"""The rules for keys whose meaning depends on other keys, and the defaults that a launch line counts on."""

import math
from typing import Any, Literal, get_args

from rollmesh.config.compat import dataset, verl_agent
from rollmesh.config.compat.rule import ACTOR, GYM, MODEL, ROLLOUT, Effect, Line, Rule, Settings, rule
from rollmesh.config.compat.tasks import ROUNDS, Names
from rollmesh.config.schema import Count, Integer, Logger, Name, NonNegative, Share, Temperature, Whole
from rollmesh.errors import InputError

ESTIMATORS = {"kl": "kl", "k1": "kl", "low_var_kl": "low_var_kl", "k3": "low_var_kl"}
NO_WANDB = "W&B is used only when asked for: add trainer.logger=[console,wandb]"
NO_CRITIC = "only PPO has a critic (algorithm.adv_estimator=gae)"
NO_LORA = "the LoRA rank is 0"
_VAGEN_PROMPT, _VAGEN_RESPONSE = 9000, 8000
_GRL_BATCH = "GRL's batch is rollout.agent_group_num groups of rollout.agent_group_size"


def assumed(line: Line) -> Settings:
    """The source's defaults, for what is given nowhere. A stray key is no launch line, and brings none of them."""
    if "algorithm.adv_estimator" not in line.values:
        return {}
    config = line.config
    settings: Settings = {"optim.lr": 1e-6, "optim.weight_decay": 0.01, "learner.gradient_checkpointing": True}
    if config.model.max_context is None:  # vLLM would want cache for a model's whole context, often 128k tokens
        turn = line.get("data.max_prompt_length", 0) + line.get("data.max_response_length", 0)
        settings["model.max_context"] = max(16384, turn)
    if config.algorithm.has_critic:
        settings |= {"rollout.n": 1, "algorithm.gamma": 1.0, "algorithm.lam": 1.0, "critic.clip": 0.5}
    if config.algorithm.name == "reinforce_pp":
        settings |= {"rollout.n": 1, "algorithm.gamma": 1.0}
    if config.algorithm.loss == "clip" and not line.agentgym:  # AgentGym-RL's copy of verl is older than the dual clip
        settings["algorithm.dual_clip"] = 3.0
    if separate_critic(line):
        settings["critic.lr"] = 1e-5
    if config.model.lora_rank and line.get(f"{MODEL}.lora_rank"):
        settings["model.lora_alpha"] = 16
    if len(line.get(f"{ROUNDS}.rounds", ())) > 1:
        settings["rollout.turn_limit_every"] = 100
    if line.get(f"{GYM}.task_name"):
        settings["algorithm.entropy_coef"] = 0.001
        placed = any(map(line.own, ("learner.workers", "engine.replicas", "cluster.placement", "engine.attach")))
        if not (placed or config.rollout.max_staleness or "trainer.n_gpus_per_node" in line.values):
            settings |= _sharing(8, line)
    return settings | verl_agent.assumed(line) if line.verl_agent else settings


def has_critic(line: Line) -> bool:
    return line.config.algorithm.has_critic


def separate_critic(line: Line) -> bool:
    return has_critic(line) and line.config.critic.kind == "separate"


@rule(Name)
def critic_path(path: str, line: Line) -> Effect:
    # Left to follow the policy, the critic also follows a model.path that comes later.
    return {"critic.path": None if path == line.get(f"{MODEL}.path") else path}


@rule(Literal["identity", "mean", "mean_std", "asym_clip"], late=True)
def normalization(method: str, line: Line) -> Effect:
    # GRL normalises the scores and then estimates advantages. Under our GRPO the two are one step.
    return {"reward.normalize": "auto" if method == "identity" and not has_critic(line) else method}


def clip(side: str) -> str:
    return f"{ACTOR}.clip_ratio_{side}"


@rule(Share)
def clip_ratio(ratio: float, line: Line) -> Effect:
    settings: Settings = {f"algorithm.clip_{side}": ratio for side in ("low", "high") if clip(side) not in line.values}
    return settings or "clip_ratio_low and clip_ratio_high take its place"


def kl_in_loss(line: Line) -> bool:
    return line.get(f"{ACTOR}.use_kl_loss", False)


def kl_in_reward(line: Line) -> bool:
    # AgentGym-RL has no switch for it: what is not in the loss is in the reward.
    return not kl_in_loss(line) and line.get("algorithm.use_kl_in_reward", line.agentgym)


def _kl(line: Line, where: str, coef_key: str, estimator_key: str, default: str) -> Settings:
    name = ESTIMATORS[line.get(estimator_key, default)]
    return {"kl.where": where, "kl.coef": line.get(coef_key, 0.001), "kl.estimator": name}


def _kl_outside_loss(line: Line, turned_off: str) -> Effect:
    if kl_in_reward(line):
        return _kl(line, "reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty", "kl")
    kl = line.config.kl
    return f"KL is in the {kl.where}, where kl.coef sets it" if kl.coef and kl.where != turned_off else {"kl.coef": 0.0}


@rule(bool, late=True)
def use_kl_loss(on: bool, line: Line) -> Effect:
    if on:
        return _kl(line, "loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type", "low_var_kl")
    return _kl_outside_loss(line, "loss")


@rule(bool, late=True)
def use_kl_in_reward(on: bool, line: Line) -> Effect:
    if kl_in_loss(line):
        if on and line.training and line.get("algorithm.kl_ctrl.kl_coef") != 0:
            raise InputError("KL acts in one place, and use_kl_loss puts it in the loss. Turn one of the two off")
        return "it adds nothing to the KL that use_kl_loss puts in the loss" if on else {}
    return _kl_outside_loss(line, "reward")


@rule(NonNegative, late=True)
def kl_coef(coef: float, line: Line) -> Effect:
    if kl_in_loss(line):
        return "it weighs KL in the reward; under use_kl_loss, kl_loss_coef counts"
    return _kl_outside_loss(line, "reward") if kl_in_reward(line) or not coef else "algorithm.use_kl_in_reward is off"


@rule(Count, late=True)
def batch_size(prompts: int, line: Line) -> Effect:
    tasks = len(line.config.data.train) or 1
    return _GRL_BATCH if line.grl else {"rollout.groups": math.ceil(prompts / tasks)}


@rule(Count)
def group_size(n: int, line: Line) -> Effect:
    if "env.rollout.n" in line.values:
        return "env.rollout.n takes its place"
    return _GRL_BATCH if "rollout.agent_group_size" in line.values else {"rollout.n": n}


@rule(Count, late=True)
def mini_batch_size(rows: int, line: Line) -> Effect:
    if line.verl_agent:
        return {"algorithm.minibatch_turns": rows, "algorithm.minibatches": 1}
    # A row is a prompt, which is sampled n times. In GRL it is already an episode.
    episodes = line.grl or f"{ACTOR}.ppo_mini_batch_size" in line.spellings
    return {
        "algorithm.minibatch_episodes": rows * (1 if episodes else line.config.rollout.n),
        "algorithm.minibatches": 1,
    }


def _interaction(line: Line) -> int | None:
    """The tokens that AgentGym-RL or VAGEN allows a whole episode."""
    if dataset.of_vagen(line):
        response = line.get(f"{ROLLOUT}.response_length") or line.get("data.max_response_length", _VAGEN_RESPONSE)
        return line.get("data.max_prompt_length", _VAGEN_PROMPT) + response
    if line.agentgym and (response := line.get("data.max_response_length")):
        return line.get("data.max_prompt_length", 2048) + response
    return None


def _context(line: Line, tokens: int) -> Effect:
    whole, window = _interaction(line), line.get(f"{ROLLOUT}.max_model_len")
    if whole and whole < tokens:
        return f"data.max_prompt_length and data.max_response_length allow less: {whole} tokens"
    if window and window < tokens:
        return f"{ROLLOUT}.max_model_len allows less: {window} tokens"
    return {"model.max_context": tokens}


@rule(Count)
def prompt_length(tokens: int, line: Line) -> Effect:
    if dataset.present(line):
        return dataset.in_task(max_prompt_tokens=tokens)
    whole = _interaction(line)
    return _context(line, whole) if whole else "a prompt has no limit of its own; model.max_context bounds an episode"


@rule(Count)
def response_length(tokens: int, line: Line) -> Effect:
    whole = _interaction(line)
    whole_episode = _context(line, whole) if whole else {}
    if line.agentgym:
        return whole_episode
    # In VAGEN, one reply may take all of it, unless its entry has a response_length_per_turn.
    return {"rollout.max_tokens": tokens} | (whole_episode if isinstance(whole_episode, dict) else {})


@rule(Count)
def sampler_response_length(tokens: int, line: Line) -> Effect:
    if line.agentgym:
        return "data.max_response_length bounds the interaction, and rollout.max_tokens a turn"
    return response_length.apply(tokens, line)


@rule(Count)
def model_length(tokens: int, line: Line) -> Effect:
    return _context(line, tokens)


def _sharing(per_node: int, line: Line) -> Settings:
    if not per_node:
        return {"learner.workers": 1, "engine.replicas": 1, "cluster.placement": "auto"}
    if per_node % (width := line.config.engine.tensor_parallel):
        raise InputError(f"a node's {per_node} GPU(s) cannot be divided into replicas of {width} (tensor parallel)")
    gpus = per_node * line.get("trainer.nnodes", 1)
    return {"learner.workers": gpus, "engine.replicas": gpus // width, "cluster.placement": "colocated"}


@rule(Whole, late=True)
def gpus_per_node(count: int, line: Line) -> Effect:
    return _sharing(count, line)


@rule(Count)
def nodes(_: int, line: Line) -> Effect:
    counted = "trainer.n_gpus_per_node" in line.values or line.get(f"{GYM}.task_name")
    return {} if counted else "trainer.n_gpus_per_node is not given"


@rule(Name)
def engine(name: str, line: Line) -> Effect:
    known = {"vllm": "vllm", "hf": "transformers"}
    return {"engine.name": known[name]} if name in known else f"there is no {name} engine; engine.name chooses one"


def vllm_argument(name: str, takes: Any) -> Rule:
    return Rule(lambda value, _: {f"engine.vllm.{name}": value}, takes)


@rule(Names)
def lora_targets(names: list[str], line: Line) -> Effect:
    return {"model.lora_targets": None if names == ["all-linear"] else names}


@rule(Integer)
def warmup_steps(steps: int, line: Line) -> Effect:
    return {"optim.warmup_steps": steps} if steps >= 0 else "it is negative, which leaves it to lr_warmup_steps_ratio"


@rule(Share, late=True)
def warmup_ratio(ratio: float, line: Line) -> Effect:
    if line.get(f"{ACTOR}.optim.lr_warmup_steps", -1) >= 0:
        return "lr_warmup_steps takes its place"
    if ratio and not line.config.run.steps:
        if line.own("optim.warmup_steps"):
            return "optim.warmup_steps takes its place"
        if not line.training:
            return "this command trains nothing"
        raise InputError("the number of steps is not known until the data is read. Give lr_warmup_steps in its place")
    return {"optim.warmup_steps": int(ratio * (line.config.run.steps or 0))}


@rule(bool)
def sample_in_validation(on: bool, line: Line) -> Effect:
    return {"eval.temperature": line.get(f"{ROLLOUT}.val_kwargs.temperature", 1.0) if on else 0.0}


@rule(Temperature)
def validation_temperature(value: float, line: Line) -> Effect:
    greedy = line.get(f"{ROLLOUT}.val_kwargs.do_sample") is False
    return "val_kwargs.do_sample is off" if greedy and value else {"eval.temperature": value}


@rule(Count)
def epochs(count: int, line: Line) -> Effect:
    if verl_agent.ENV_NAME in line.values:
        return verl_agent.epochs(count, line)
    return "GRL runs for trainer.total_training_steps" if line.grl else {"run.epochs": count}


def frequency(ours: str) -> Rule:
    """verl turns these off with -1, and we with 0."""
    return Rule(lambda steps, _: {ours: max(steps, 0)}, Integer)


@rule(bool)
def validate_only(on: bool, line: Line) -> Effect:
    if on and line.training:
        raise InputError("to evaluate without training, give the same arguments to `rollmesh eval`")
    return "the command decides: `rollmesh eval` only evaluates"


@rule(Name, late=True)
def experiment(name: str, line: Line) -> Effect:
    # Without this, a second experiment on the same tasks would resume the first.
    return {"run.name": name} if line.config.run.dir else {"run.dir": f"runs/{name}"}


@rule(Names)
def loggers(names: list[str], line: Line) -> Effect:
    # The console stands in for the loggers that do not exist, or such a run would show no figure at all.
    return {"run.loggers": list(dict.fromkeys(name if name in get_args(Logger) else "console" for name in names))}


def with_wandb(line: Line) -> bool:
    return "wandb" in line.config.run.loggers


def absent_loggers(line: Line) -> dict[str, str]:
    """One key, part of which has no effect."""
    return {
        f"trainer.logger={name}": "there is no such logger; the figures are in metrics.jsonl"
        for name in line.get("trainer.logger", ())
        if name not in get_args(Logger)
    }
