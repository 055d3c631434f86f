"""Types and limits of the config's keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rollmesh.config.compat import grl_entry


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def is_users(name: str) -> bool:
    """Whether it names a user's function, and not a built-in one."""
    return ":" in name


def _built_in_or_users(*built_in: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in built_in and not is_users(name):
            raise ValueError(f"should be {', '.join(map(repr, built_in))} or module:function, not {name!r}")
        return name

    return AfterValidator(check)


ESTIMATOR_NAMES = "grpo", "gigpo", "ppo", "rloo", "reinforce_pp", "reinforce_pp_baseline", "sft", "distill"
LOSS_NAMES = "clip", "gspo", "cispo"

Integer = Annotated[int, Field(gt=-(2**64), lt=2**64), BeforeValidator(_not_bool)]  # a float can hold each
Number = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1)]
Whole = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Beta = Annotated[Number, Field(ge=0, lt=1)]
Temperature = Annotated[Number, Field(ge=0, le=2)]  # vLLM takes no more, and a config should run on any engine
Name = Annotated[str, Field(min_length=1)]
Logger = Literal["console", "wandb", "tensorboard"]

MIN_TEMPERATURE = 0.01  # vLLM silently raises a lower one to this, and the learner would not know


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Machine(Section):
    """Something that serves one episode at a time. Its name is its identity, across tasks and jobs."""

    name: Name
    """The machine's identity across tasks and jobs. A name alone may stand for the whole entry."""
    settle: NonNegative | None = None
    """The cooldown after a fault, in seconds: the longest that the machine may go on working on a request. The default
    is the task's `timeouts.step`."""
    restore: Name | Annotated[list[str], Field(min_length=1)] | None = None
    """A command that undoes the last episode. A string goes to `/bin/sh`, and a list is a program and its arguments."""
    config: dict[Any, Any] = {}
    """Merged over the task's `config` for the episodes on this machine."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Timeouts(Section):
    reset: Positive = 300
    """Seconds for the environment's `reset`."""
    step: Positive = 120
    """Seconds for each `step`."""
    episode: Positive = 1800
    """Seconds for all of an episode's steps, checked between turns. Waits for a machine, for replies and for other
    episodes do not count."""
    finish: Positive = 600
    """Seconds for the final scoring, and so for each reward function."""
    close: Positive = 60
    """Seconds for `close`."""
    lease: Positive = 3600
    """Seconds to wait for each of a machine's two locks before the attempt is a fault."""
    silence: Annotated[Number, Field(ge=1)] = 15
    """Seconds without a heartbeat before a process counts as frozen."""
    restore: Positive = 600
    """Seconds for a machine's restore hook."""


class Images(Section):
    max_side: Count | None = None
    """Shrinks a larger picture to this many pixels on its longer side."""
    keep: Count | None = None
    """How many of the latest pictures stay in the context; null keeps all. Earlier ones become a short note."""
    blank: bool = False
    """Shows plain grey in place of each picture, as a control for whether the policy looks at them."""


class Limits(Section):
    """The most that one observation may hold."""

    characters: Count = 1_000_000
    """The most characters in one observation. More is a fault."""
    images: Count = 64
    """The most images in one observation."""
    pixels: Count = 64_000_000
    """The most pixels in one observation."""


class Select(Section):
    """Train only on the rows whose pass rate, in an evaluation's results, lies strictly between the bounds."""

    pass_rates: Name
    """The `pass_rates.json` that `rollmesh eval` wrote, or its folder, on disk or in S3."""
    above: Number = 0.0
    """A row is kept if its pass rate is above this. -1 also keeps the rows that never passed."""
    below: Number = 1.0
    """A row is kept if its pass rate is below this."""


class Placement(Section):
    """The nodes of a Ray cluster that a task's environments run on."""

    labels: dict[Name, Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*$")]] = {}
    """The Ray labels that a node must have."""
    resources: dict[Name, Positive] = {}
    """The Ray resources that each replica reserves, such as `{CPU: 8}`."""
    replicas: Count = 1
    """How many EnvProxies share the episodes, each with Sessions on its own node."""
    collectors: Whole = 0
    """How many Collectors of its own play the task on such nodes. With 0, those of the driver's node do."""


class Task(Section):
    env: Name
    """A built-in name, an entry point in the group `rollmesh.envs`, `module:Class`, `file.py:Class`, or
    `module:function` for an agent of your own."""
    config: dict[Any, Any] = {}
    """The environment's own settings."""
    max_turns: Count = 10
    """The most replies in an episode. Where it is not given, the environment's `turn_limit` replaces the default."""
    max_tokens: Count | None = None
    """The most tokens in each reply; null is `rollout.max_tokens`."""
    max_prompt_tokens: Count | None = None
    """Renders every row's prompt at the start of a run, and treats longer ones as `long_prompts` says."""
    long_prompts: Literal["error", "skip"] = "error"
    """`error` refuses to start, and `skip` leaves such rows out of training and evaluation. No prompt is cut."""
    system_prompt: str | None = None
    """Replaces the environment's system prompt."""
    reply_prefix: str = ""
    """Starts each reply in place of the environment's prefix, and is not trained on. The environment gets it too."""
    reply_suffix: str = ""
    """Ends each reply, and is not trained on. The environment gets it too."""
    truncation: Literal["left", "none"] | None = None
    """`left` drops the oldest turns from a full context, and `none` ends the episode there. null is `left` if the
    environment sets `truncates = True`."""
    images: Images = Images()
    limits: Limits = Limits()
    machines: list[Machine] = []
    """The machines that the task plays on, one episode at a time. The default is the environment's own."""
    max_concurrent: Count = 64
    """The most episodes at once. Where it is not given, it is `rollout.max_concurrent`."""
    timeouts: Timeouts = Timeouts()
    on_crash: Literal["auto", "drop", "fail"] = "auto"
    """What follows when the environment crashes twice at the same replies: `drop` drops the episode, and `fail` scores
    it as a failure. `auto` is `fail` if another episode of the group finished with other replies, and else `drop`."""
    isolated: bool = False
    """Starts a new process for each episode. Set it for code that leaks or is not reentrant."""
    placement: Placement | None = None
    """Runs the environments on other nodes. null is the driver's node."""
    holdout: Share = 0.1
    """The share of rows that is kept for evaluation."""
    select: Select | None = None

    @property
    def has_agent(self) -> bool:
        """Whether the agent layer plays it, as far as that shows without importing the environment."""
        return grl_entry.has_agent_layer(self.env) or grl_entry.AGENT_KEY in self.config

    @model_validator(mode="before")
    @classmethod
    def _from_agents_entry(cls, value: Any) -> Any:
        return grl_entry.as_task(value, dict(Timeouts())) if isinstance(value, dict) else value


class EvalEntry(Section):
    task: Name
    """The task's name. A name alone may stand for the whole entry."""
    groups: Count | None = None
    """Items for this task, in place of `rollout.groups` or `eval.episodes`."""
    n: Count | None = None
    """Episodes on each item, in place of `rollout.n` or `eval.n`."""
    max_tokens: Count | None = None
    """The most tokens in each reply, in place of the task's."""
    temperature: Temperature | None = None
    """In place of `rollout.temperature` or `eval.temperature`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"task": value} if isinstance(value, str) else value


class TrainEntry(EvalEntry):
    """What it leaves out comes from `rollout`, and not from `eval`."""


class DataConfig(Section):
    train: list[TrainEntry]
    eval: list[EvalEntry]
    demos: Name | Annotated[list[Name], Field(min_length=1)] | None = None


class Adapter(Section):
    """All that gives LoRA's weights their meaning, beside the base model."""

    rank: int
    alpha: float
    targets: tuple[str, ...] | None
    quantization: str

    def describe(self) -> str:
        targets = f" model.lora_targets=[{','.join(self.targets)}]" if self.targets else ""
        quantization = "" if self.quantization == "none" else f" model.quantization={self.quantization}"
        return f"model.lora_rank={self.rank} model.lora_alpha={self.alpha:g}{targets}{quantization}"


class ModelConfig(Section):
    path: Name
    dtype: Literal["auto", "float32", "bfloat16"]
    max_context: Annotated[Integer, Field(ge=2)] | None
    stop_tokens: list[str] | None
    chat_template: Name | None = None
    chat_template_kwargs: dict[str, Any]
    processor_kwargs: dict[str, Any]
    freeze_vision: bool
    lora_rank: Annotated[Whole, Field(le=512)]
    lora_alpha: Positive | None
    lora_targets: Annotated[list[Name], Field(min_length=1)] | None
    quantization: Literal["none", "nf4"]

    @property
    def adapter(self) -> "Adapter | None":
        if not self.lora_rank:
            return None
        targets = tuple(sorted(self.lora_targets)) if self.lora_targets else None
        alpha = self.lora_alpha or 2 * self.lora_rank
        return Adapter(rank=self.lora_rank, alpha=alpha, targets=targets, quantization=self.quantization)


class RolloutConfig(Section):
    n: Count
    groups: Count
    max_tokens: Count
    temperature: Temperature
    max_staleness: Whole
    turn_limits: list[Count]
    turn_limit_every: Count
    max_concurrent: Count = 64


class RewardConfig(Section):
    normalize: Literal["auto", "identity", "mean", "mean_std", "asym_clip"]
    grouping: Literal["group", "task", "batch"]
    turn_discount: Share
    overlong_buffer: Whole = 0
    overlong_limit: Count | None = None
    overlong_factor: NonNegative = 1.0
    per_turn: bool = False
    invalid_penalty: NonNegative = 0.0


class FilterConfig(Section):
    drop_equal: bool
    keep: Annotated[Share, Field(gt=0)]
    by: Literal["std", "std_rev"]
    metric: Name = "reward"
    refill: Whole = 0


class EngineConfig(Section):
    name: Literal["auto", "vllm", "transformers", "scripted"]
    replicas: Count
    tensor_parallel: Count
    gpu_memory_utilization: Annotated[Share, Field(gt=0)]
    cache_gib: Positive
    deterministic: bool
    vllm: dict[str, Any]
    replies: list[str]
    attach: Name | None
    url: Name | None

    @model_validator(mode="after")
    def _fits_engine(self) -> Self:
        if self.name == "scripted" and not self.replies:
            raise ValueError("the scripted engine needs engine.replies, such as engine.replies=[north,east]")
        if self.name == "transformers" and self.tensor_parallel > 1:
            raise ValueError("tensor_parallel above 1 needs engine.name=vllm")
        return self


class AlgorithmConfig(Section):
    name: Annotated[str, _built_in_or_users(*ESTIMATOR_NAMES)]
    loss: Annotated[str, _built_in_or_users(*LOSS_NAMES)] = "clip"
    scale_by_std: bool
    gamma: Share
    lam: Share
    whiten: bool
    step_weight: NonNegative
    clip_low: NonNegative
    clip_high: NonNegative
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    entropy_coef: Number
    epochs: Count
    minibatches: Count
    minibatch_episodes: Count | None
    minibatch_turns: Count | None = None
    loss_mean: Literal["token", "sequence", "sequence_sum", "constant"]
    loss_scale: Positive | None = None
    importance: Literal["auto", "stale", "all"] = "auto"
    importance_cap: Annotated[Number, Field(ge=1)]
    over_cap: Literal["mask", "clamp"]

    @property
    def has_critic(self) -> bool:
        return self.name == "ppo"


class ImitationConfig(Section):
    batch: Count = 16
    warmup_steps: Whole = 0
    warmup_lr: Positive | None = None
    weight: NonNegative = 1.0
    fade_steps: Count | None = None


class TeacherConfig(Section):
    path: Name | None = None
    coef: Positive = 1.0


class ReplayConfig(Section):
    successes: Whole = 0
    weight: Positive = 1.0
    updates: Whole = 0
    batches: Count = 4


class SelectionConfig(Section):
    candidates: Whole = 0
    decay: Share = 0.5


class KlConfig(Section):
    coef: NonNegative
    where: Literal["loss", "reward"]
    estimator: Literal["kl", "low_var_kl"]


class CriticConfig(Section):
    kind: Literal["head", "separate"]
    path: Name | None
    lr: NonNegative | None
    head_lr: NonNegative
    coef: NonNegative
    clip: Positive | None
    warmup_steps: Whole


class OptimConfig(Section):
    lr: NonNegative
    betas: tuple[Beta, Beta]
    eps: Positive
    weight_decay: NonNegative
    grad_clip: NonNegative
    warmup_steps: Whole
    decay: Literal["none", "linear", "cosine"]
    min_lr_ratio: Share


class GapLimits(Section):
    float32: Positive
    bfloat16: Positive


class LearnerConfig(Section):
    backend: Literal["fsdp", "deepspeed"]
    zero_stage: Literal[2, 3]
    offload_optimizer: bool
    offload_parameters: bool
    workers: Count
    packing: Literal["auto", "tree", "flat"]
    token_budget: Count | None
    gradient_checkpointing: bool
    max_logprob_gap: GapLimits


class EvalConfig(Section):
    every: Whole
    at_start: bool
    episodes: Count
    n: Count
    temperature: Temperature
    rows: Literal["held_out", "train", "all"]


class FaultsConfig(Section):
    retries: Whole
    patience: NonNegative
    sample_timeout: Positive
    learner_timeout: Positive
    restarts: Whole = 10


class ClusterConfig(Section):
    placement: Literal["auto", "apart", "colocated"]
    start_timeout: Positive
    dashboard: bool
    local: bool
    session_processes: Count | None = None
    collectors: Count = 1


class RunConfig(Section):
    dir: Name | None
    steps: Count | None
    epochs: Count | None
    seed: Whole
    save_every: Whole
    keep: Count
    keep_best: bool
    init_from: Name | None
    viewer: bool
    loggers: list[Logger]
    name: Name | None
    project: Name | None
    group: Name | None
    sample_episodes: Whole
    callbacks: list[Name]
    save_minutes: NonNegative = 30


class Config(Section):
    model: ModelConfig
    tasks: dict[str, Task]
    data: DataConfig
    rollout: RolloutConfig
    engine: EngineConfig
    algorithm: AlgorithmConfig
    reward: RewardConfig
    filter: FilterConfig
    kl: KlConfig
    critic: CriticConfig
    optim: OptimConfig
    learner: LearnerConfig
    eval: EvalConfig
    faults: FaultsConfig
    cluster: ClusterConfig
    run: RunConfig
    imitation: ImitationConfig = ImitationConfig()
    teacher: TeacherConfig = TeacherConfig()
    replay: ReplayConfig = ReplayConfig()
    selection: SelectionConfig = SelectionConfig()

    @property
    def demos(self) -> list[str]:
        """The sources that `data.demos` names."""
        return [self.data.demos] if isinstance(self.data.demos, str) else self.data.demos or []

    def only_imitates(self, step: int) -> bool:
        """Whether this step plays nothing, and trains on demonstrations alone."""
        return self.algorithm.name == "sft" or step <= self.imitation.warmup_steps

    @property
    def dry_run(self) -> bool:
        """Scripted replies stand in for the model: none is loaded, and nothing is learned."""
        return self.engine.name == "scripted"

    @property
    def close_limit(self) -> float:
        """Seconds to wait for all open environments to close."""
        return max(task.timeouts.close for task in self.tasks.values()) + 10

    @property
    def loss_scale(self) -> float:
        """The divisor of `algorithm.loss_mean=constant`."""
        return self.algorithm.loss_scale or max(map(self.max_tokens, self.data.train), default=self.rollout.max_tokens)

    def temperature(self, entry: TrainEntry) -> float:
        return self.rollout.temperature if entry.temperature is None else entry.temperature

    def max_tokens(self, entry: EvalEntry) -> int:
        return entry.max_tokens or self.tasks[entry.task].max_tokens or self.rollout.max_tokens
