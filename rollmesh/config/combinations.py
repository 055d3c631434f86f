"""Settings that are each valid, and together cannot work or have no effect."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from rollmesh import configs
from rollmesh.config.explain import nearest
from rollmesh.config.schema import MIN_TEMPERATURE, Config, is_users
from rollmesh.config.sources import read_mapping
from rollmesh.errors import InputError

COMPARING = "grpo", "gigpo", "rloo", "reinforce_pp_baseline"
"""The estimators that compare an episode's reward with its group's, unless the `reward` section says otherwise."""
_WHITENING = "ppo", "reinforce_pp", "reinforce_pp_baseline"
_OWN_BASELINE = "rloo", "reinforce_pp", "reinforce_pp_baseline"
_OF_A_CLUSTER = ["learner.workers", "engine.replicas", "cluster.placement", "cluster.dashboard", "cluster.collectors"]


def check_combinations(config: Config, training: bool) -> None:
    """With `training` false, what only rules out training is let through."""
    checks = [_data, _model, _engine, _local]
    if training:
        checks += [_sampling, _objective, _estimator, _per_turn, _loss, _filter, _overlong, _learner, _length]
        checks += [_imitation, _teacher, _experience]
    for check in checks:
        for problem in check(config):
            raise InputError(problem)


def idle_keys(config: Config, defaults: Mapping[str, Any]) -> dict[str, str]:
    """Keys that were changed and that nothing reads, each with the reason. They stay valid, so that recipes combine."""
    name, method = config.algorithm.name, config.reward.normalize
    scaled = name == "gigpo" or (name, method) == ("grpo", "auto")
    built_in = not is_users(name)  # a user's function may read any key, and `algorithms.registry.check` judges that
    of_a_critic = ["critic", *(["algorithm.lam"] if built_in else [])]
    discounted = name in ("grpo", "rloo", "reinforce_pp_baseline")
    scaling = f"{name} does not scale by a group's deviation" if name in _OWN_BASELINE else "reward.normalize decides"
    unread = {
        f"{name} has no critic": not config.algorithm.has_critic and of_a_critic,
        f"{name} does not whiten": built_in and name not in _WHITENING and ["algorithm.whiten"],
        f"{name} discounts by reward.turn_discount": discounted and ["algorithm.gamma"],
        "it is for gigpo": built_in and name != "gigpo" and ["algorithm.step_weight"],
        scaling: built_in and not scaled and ["algorithm.scale_by_std"],
        "rewards are not normalised": built_in and not _centred(config) and ["reward.grouping"],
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


def changed_keys(config: Config, keys: Iterable[str]) -> list[str]:
    """Those of the keys, each `section.field`, that do not have their default."""
    changed = []
    for key in keys:
        section, field = key.split(".")
        if getattr(getattr(config, section), field) != _defaults()[section][field]:
            changed.append(key)
    return changed


@cache
def _defaults() -> Mapping[str, Any]:
    return read_mapping(Path(configs.__file__).with_name("defaults.yaml"))


def _centred(config: Config) -> bool:
    """Whether an episode's reward is compared with others'."""
    name, method = config.algorithm.name, config.reward.normalize
    return method != "identity" and (name in COMPARING or (name == "ppo" and method != "auto"))


def _data(config: Config) -> Iterator[str]:
    for side, entries in (("train", config.data.train), ("eval", config.data.eval)):
        names = [entry.task for entry in entries]
        for name in names:
            if name not in config.tasks:
                yield f"data.{side}: no task is named {name!r}{nearest(name, config.tasks)}"
            if names.count(name) > 1:
                yield f"data.{side}: lists {name!r} twice"
    for name, longer in itertools.permutations(config.tasks, 2):
        if f"{longer}/".startswith(f"{name}/reward/"):
            yield f"tasks: the metrics of {longer!r} would look like components of {name!r}; rename one"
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
    ppo = algorithm.has_critic
    centred = _centred(config)
    sizes = []
    for entry in config.data.train:
        n = entry.n or config.rollout.n
        sizes.append(n * (entry.groups or config.rollout.groups))
        key = f"data.train: n of {entry.task}" if entry.n else "rollout.n"
        if n == 1 and centred and reward.grouping == "group":
            who = f"reward.normalize={reward.normalize}" if ppo else algorithm.name
            who = "GRPO" if who in ("grpo", "gigpo") else who
            yield f"{key} is 1, but {who} compares the episodes of a group, so it needs at least 2"
        if n == 1 and (config.filter.drop_equal or config.filter.keep < 1):
            yield f"{key} is 1, but the filter goes by how a group's rewards vary, so it needs at least 2"
    if centred and (min(sizes) if reward.grouping == "task" else sum(sizes)) == 1:
        yield f"reward.grouping={reward.grouping} would compare an episode with itself; raise rollout.groups"
    if algorithm.minibatch_episodes and algorithm.minibatches > 1:
        yield "algorithm.minibatches and algorithm.minibatch_episodes each cut up the batch; give one"
    if algorithm.minibatch_turns and (algorithm.minibatch_episodes or algorithm.minibatches > 1):
        other = "minibatch_episodes" if algorithm.minibatch_episodes else "minibatches"
        yield f"algorithm.minibatch_turns and algorithm.{other} each cut up the batch; give one"
    if algorithm.name in ("ppo", "reinforce_pp") and reward.turn_discount != 1:
        yield f"reward.turn_discount shares out an episode's score; {algorithm.name} discounts by algorithm.gamma"
    if ppo and critic.kind == "head" and (critic.path or critic.lr is not None):
        yield f"critic.{'path' if critic.path else 'lr'} needs critic.kind=separate; a head has critic.head_lr"


def _estimator(config: Config) -> Iterator[str]:
    name = config.algorithm.name
    if name not in _OWN_BASELINE:
        return
    for key in changed_keys(config, ["reward.normalize", "reward.grouping"]):
        yield f"{key} is for grpo, gigpo and ppo; {name} has a baseline of its own"
    if name != "reinforce_pp" and config.algorithm.gamma != 1 and changed_keys(config, ["algorithm.gamma"]):
        yield f"algorithm.gamma is for gigpo, ppo and reinforce_pp; {name} discounts by reward.turn_discount"


def _per_turn(config: Config) -> Iterator[str]:
    name = config.algorithm.name
    if not config.reward.per_turn:
        if config.reward.invalid_penalty:
            yield "reward.invalid_penalty needs reward.per_turn=true"
        return
    if name in ("reinforce_pp", "reinforce_pp_baseline"):
        yield f"reward.per_turn is for grpo, gigpo, rloo and ppo, and not for {name}"
    for key in changed_keys(config, ["reward.normalize", "reward.grouping", "reward.turn_discount"]):
        yield f"{key} is for an episode's score, and reward.per_turn scores turns; give one"
    if name == "ppo" and (config.algorithm.gamma, config.algorithm.lam) != (1, 1):
        yield "under reward.per_turn, PPO does not look past a turn; set algorithm.gamma=1 and algorithm.lam=1"


def _loss(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    if algorithm.dual_clip and algorithm.loss == "cispo":
        yield "algorithm.dual_clip is for the losses clip and gspo; cispo bounds every ratio by algorithm.clip_high"
    if algorithm.loss_scale and algorithm.loss_mean != "constant":
        yield "algorithm.loss_scale needs algorithm.loss_mean=constant"


def _filter(config: Config) -> Iterator[str]:
    settings = config.filter
    if settings.refill and not settings.drop_equal:
        yield "filter.refill needs filter.drop_equal=true: it replaces the groups that scored alike"
    if settings.refill and settings.keep < 1:
        yield "filter.refill fills the batch, and filter.keep trains on a part of it; give one"
    if settings.metric != "reward" and not settings.drop_equal and settings.keep == 1:
        yield "filter.metric needs filter.drop_equal=true, or filter.keep below 1"


def _overlong(config: Config) -> Iterator[str]:
    buffer, limit = config.reward.overlong_buffer, config.reward.overlong_limit
    if not buffer:
        for key in changed_keys(config, ["reward.overlong_limit", "reward.overlong_factor"]):
            yield f"{key} needs reward.overlong_buffer above 0"
    for entry in config.data.train:
        if buffer > (limit or config.max_tokens(entry)):
            what = f"reward.overlong_limit, {limit}" if limit else f"the longest reply of task {entry.task}"
            yield f"reward.overlong_buffer is {buffer} tokens, which is more than {what}"


def _imitation(config: Config) -> Iterator[str]:
    settings, sft = config.imitation, config.algorithm.name == "sft"
    if not config.demos:
        if sft:
            yield "algorithm.name=sft needs data.demos: chat data, or the folder of a run"
        for key in changed_keys(config, _keys_of("imitation")):
            yield f"{key} needs data.demos"
    elif sft:
        of_episodes = ["algorithm.loss", "algorithm.entropy_coef", "kl.coef", "teacher.path"]
        of_episodes += ["replay.successes", "replay.updates", "selection.candidates"]
        for key in changed_keys(config, [*of_episodes, *(k for k in _keys_of("imitation") if k != "imitation.batch")]):
            yield f"{key} is for a run that plays episodes, and algorithm.name=sft plays none"
    elif not (settings.warmup_steps or settings.weight):
        yield "data.demos would never be trained on; set imitation.warmup_steps or imitation.weight above 0"
    elif config.run.steps and settings.warmup_steps >= config.run.steps:
        yield f"imitation.warmup_steps takes all {config.run.steps} run.steps; raise those, or set algorithm.name=sft"
    if settings.warmup_lr and not (settings.warmup_steps and config.optim.lr):
        yield "imitation.warmup_lr needs imitation.warmup_steps and optim.lr above 0"
    if settings.fade_steps and not settings.weight:
        yield "imitation.fade_steps needs imitation.weight above 0"


def _teacher(config: Config) -> Iterator[str]:
    if config.teacher.path:
        return
    if config.algorithm.name == "distill":
        yield "algorithm.name=distill needs teacher.path"
    for key in changed_keys(config, ["teacher.coef"]):
        yield f"{key} needs teacher.path"


def _experience(config: Config) -> Iterator[str]:
    switches = {"replay.weight": "replay.successes", "replay.batches": "replay.updates"}
    switches["selection.decay"] = "selection.candidates"
    for key in changed_keys(config, switches):
        if not changed_keys(config, [switches[key]]):
            yield f"{key} needs {switches[key]} above 0"
    if config.replay.updates and config.algorithm.has_critic:
        yield "replay.updates cannot go with ppo, whose advantages age with its critic; raise algorithm.epochs"


def _keys_of(section: str) -> list[str]:
    return [f"{section}.{field}" for field in _defaults()[section]]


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
