"""Settings that are each valid, and together cannot work or have no effect."""

from collections.abc import Iterator, Mapping
from typing import Any

from rollmesh.config.explain import nearest
from rollmesh.config.schema import MIN_TEMPERATURE, Config
from rollmesh.errors import InputError

_OF_A_CLUSTER = ["learner.workers", "engine.replicas", "cluster.placement", "cluster.dashboard"]


def check_combinations(config: Config, training: bool) -> None:
    """With `training` false, what only rules out training is let through."""
    checks = [_data, _model, _engine, _local, *([_sampling, _objective, _learner, _length] if training else [])]
    for check in checks:
        for problem in check(config):
            raise InputError(problem)


def idle_keys(config: Config, defaults: Mapping[str, Any]) -> dict[str, str]:
    """Keys that were changed and that nothing reads, each with the reason. They stay valid, so that recipes combine."""
    name, method = config.algorithm.name, config.reward.normalize
    scaled = name == "gigpo" or (name, method) == ("grpo", "auto")
    unread = {
        f"{name} has no critic": name != "ppo" and ["algorithm.lam", "algorithm.whiten", "critic"],
        "grpo discounts by reward.turn_discount": name == "grpo" and ["algorithm.gamma"],
        "it is for gigpo": name != "gigpo" and ["algorithm.step_weight"],
        "reward.normalize decides": not scaled and ["algorithm.scale_by_std"],
        "rewards are not normalised": not _centred(config) and ["reward.grouping"],
        "it is for learner.backend=deepspeed": config.learner.backend != "deepspeed" and ["learner.zero_stage"],
        "it is for engine.name=scripted": not config.dry_run and ["engine.replies"],
        "cluster.local=true has one process, and no Ray": config.cluster.local and _OF_A_CLUSTER,
        "it is for vLLM": config.engine.name == "transformers" and ["engine.vllm"],
    }
    values = config.model_dump()
    return {
        f"{section}.{field}": reason
        for reason, keys in unread.items()
        for section, _, only in (key.partition(".") for key in keys or ())
        for field, value in values[section].items()
        if only in ("", field) and value != defaults[section][field]
    }


def _centred(config: Config) -> bool:
    """Whether an episode's reward is compared with others'."""
    method = config.reward.normalize
    return method != "identity" and (config.algorithm.name, method) != ("ppo", "auto")


def _data(config: Config) -> Iterator[str]:
    for side, entries in (("train", config.data.train), ("eval", config.data.eval)):
        names = [entry.task for entry in entries]
        for name in names:
            if name not in config.tasks:
                yield f"data.{side}: no task is named {name!r}{nearest(name, config.tasks)}"
            if names.count(name) > 1:
                yield f"data.{side}: lists {name!r} twice"
    for other in config.data.eval:
        temperature = config.eval.temperature if other.temperature is None else other.temperature
        if (other.n or config.eval.n) > 1 and not temperature and not config.dry_run:
            yield f"several greedy evaluations of an item of {other.task} would be alike; set eval.temperature too"


def _model(config: Config) -> Iterator[str]:
    model = config.model
    for key, given in (("lora_alpha", model.lora_alpha), ("lora_targets", model.lora_targets)):
        if given and not model.lora_rank:
            yield f"model.{key} needs model.lora_rank above 0"
    if model.quantization != "none" and not model.lora_rank:
        yield "model.quantization needs model.lora_rank above 0: 4-bit weights cannot be trained"


def _engine(config: Config) -> Iterator[str]:
    engine = config.engine
    if engine.url and engine.attach:
        yield "engine.url and engine.attach each name the sampler; give one"
    if engine.url and engine.deterministic:
        yield "engine.deterministic cannot hold with engine.url: that server batches requests as it likes"
    if engine.attach and config.cluster.placement == "colocated":
        yield "cluster.placement=colocated cannot work with engine.attach: a served Policy has GPUs of its own"


def _local(config: Config) -> Iterator[str]:
    if not config.cluster.local:
        return
    if config.engine.attach:
        yield "engine.attach needs Ray, which cluster.local=true does without"
    if config.engine.tensor_parallel > 1:
        yield "engine.tensor_parallel above 1 needs several processes, and cluster.local=true has one"
    for name, task in config.tasks.items():
        if task.isolated:
            yield f"tasks.{name}.isolated needs a process for each episode, and cluster.local=true has one in all"


def _sampling(config: Config) -> Iterator[str]:
    if not config.data.train:
        yield "data.train: lists no task"
    if config.engine.url:
        yield "engine.url is for evaluation: such a server takes no weights. To train on a served Policy, attach to it"
    if config.eval.rows != "held_out":
        yield f"eval.rows={config.eval.rows} is for `rollmesh eval`: during training, evaluation is on held-out rows"
    if config.rollout.max_staleness and config.cluster.placement == "colocated":
        yield "rollout.max_staleness above 0 samples during the update, which cluster.placement=colocated rules out"
    if config.rollout.max_staleness and config.engine.deterministic:
        yield "engine.deterministic needs rollout.max_staleness=0: above that, timing decides which weights a call gets"
    for entry in config.data.train:
        if config.temperature(entry) < MIN_TEMPERATURE and not config.dry_run:
            key = "rollout.temperature" if entry.temperature is None else f"data.train: temperature of {entry.task}"
            yield f"{key} must be at least {MIN_TEMPERATURE}: greedy episodes give nothing to compare"


def _objective(config: Config) -> Iterator[str]:
    algorithm, reward, critic = config.algorithm, config.reward, config.critic
    ppo = algorithm.name == "ppo"
    centred = _centred(config)
    sizes = []
    for entry in config.data.train:
        n = entry.n or config.rollout.n
        sizes.append(n * (entry.groups or config.rollout.groups))
        key = f"data.train: n of {entry.task}" if entry.n else "rollout.n"
        if n == 1 and centred and reward.grouping == "group":
            who = f"reward.normalize={reward.normalize}" if ppo else "GRPO"
            yield f"{key} is 1, but {who} compares the episodes of a group, so it needs at least 2"
        if n == 1 and (config.filter.drop_equal or config.filter.keep < 1):
            yield f"{key} is 1, but the filter goes by how a group's rewards vary, so it needs at least 2"
    if centred and (min(sizes) if reward.grouping == "task" else sum(sizes)) == 1:
        yield f"reward.grouping={reward.grouping} would compare an episode with itself; raise rollout.groups"
    if algorithm.minibatch_episodes and algorithm.minibatches > 1:
        yield "algorithm.minibatches and algorithm.minibatch_episodes each cut up the batch; give one"
    if ppo and reward.turn_discount != 1:
        yield "reward.turn_discount is for grpo and gigpo; ppo discounts by algorithm.gamma"
    if ppo and critic.kind == "head" and (critic.path or critic.lr is not None):
        yield f"critic.{'path' if critic.path else 'lr'} needs critic.kind=separate; a head has critic.head_lr"


def _learner(config: Config) -> Iterator[str]:
    learner = config.learner
    if learner.backend == "deepspeed":
        if learner.offload_parameters and learner.zero_stage != 3:
            yield "learner.offload_parameters needs learner.zero_stage=3 under DeepSpeed"
        if config.model.quantization != "none":
            yield "model.quantization needs learner.backend=fsdp: DeepSpeed cannot partition 4-bit weights"
    if learner.offload_parameters and config.model.quantization != "none":
        yield "learner.offload_parameters cannot move 4-bit weights; leave out one of the two"


def _length(config: Config) -> Iterator[str]:
    if not (config.run.steps or config.run.epochs):
        yield "run.steps is null, so the run needs run.epochs"
