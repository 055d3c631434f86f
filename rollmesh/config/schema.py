"""Types and limits of the config's keys, and the combinations that cannot work."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _only_zero(feature: str) -> AfterValidator:
    def check(value: int) -> int:
        if value:
            raise ValueError(f"must be 0: this version has no {feature}")
        return value

    return AfterValidator(check)


Integer = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1)]
Whole = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Beta = Annotated[Number, Field(ge=0, lt=1)]
Temperature = Annotated[Number, Field(ge=0, le=2)]  # vLLM takes no more, and a config should run on any engine
Name = Annotated[str, Field(min_length=1)]

MIN_TEMPERATURE = 0.01  # vLLM silently raises a lower one to this, and the learner would not know


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Machine(Section):
    """Something that serves one episode at a time. Its name is its identity, across tasks and jobs."""

    name: Name
    settle: NonNegative | None = None
    restore: Name | Annotated[list[str], Field(min_length=1)] | None = None
    config: dict[Any, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Timeouts(Section):
    reset: Positive = 300
    step: Positive = 120
    episode: Positive = 1800
    finish: Positive = 600
    close: Positive = 60
    lease: Positive = 3600
    silence: Annotated[Number, Field(ge=1)] = 15
    restore: Positive = 600


class Images(Section):
    max_side: Count | None = None
    keep: Count | None = None
    blank: bool = False


class Task(Section):
    env: Name
    config: dict[Any, Any] = {}
    max_turns: Count = 10
    max_tokens: Count | None = None
    system_prompt: str | None = None
    reply_prefix: str = ""
    reply_suffix: str = ""
    images: Images = Images()
    machines: list[Machine] = []
    max_concurrent: Count = 64
    timeouts: Timeouts = Timeouts()
    on_crash: Literal["drop", "fail"] = "drop"
    isolated: bool = False
    holdout: Share = 0.1


class EvalEntry(Section):
    task: Name
    max_tokens: Count | None = None
    temperature: Temperature | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"task": value} if isinstance(value, str) else value


class TrainEntry(EvalEntry):
    groups: Count | None = None
    n: Count | None = None


class DataConfig(Section):
    train: list[TrainEntry]
    eval: list[EvalEntry]


class ModelConfig(Section):
    path: Name
    dtype: Literal["auto", "float32", "bfloat16"]
    max_context: Annotated[Integer, Field(ge=2)] | None
    stop_tokens: list[str] | None
    chat_template_kwargs: dict[str, Any]
    processor_kwargs: dict[str, Any]
    freeze_vision: bool
    lora_rank: Annotated[Integer, _only_zero("LoRA")]


class RolloutConfig(Section):
    n: Count
    groups: Count
    max_tokens: Count
    temperature: Temperature
    max_staleness: Annotated[Integer, _only_zero("asynchronous training")]


class EngineConfig(Section):
    name: Literal["auto", "vllm", "transformers", "scripted"]
    replicas: Count
    tensor_parallel: Count
    gpu_memory_utilization: Annotated[Share, Field(gt=0)]
    cache_gib: Positive
    vllm: dict[str, Any]
    replies: list[str]

    @model_validator(mode="after")
    def _fits_engine(self) -> Self:
        if self.name == "scripted" and not self.replies:
            raise ValueError("the scripted engine needs engine.replies, such as engine.replies=[north,east]")
        if self.name == "transformers" and self.tensor_parallel > 1:
            raise ValueError("tensor_parallel above 1 needs engine.name=vllm")
        return self


class AlgorithmConfig(Section):
    name: Literal["grpo", "gigpo"]
    scale_by_std: bool
    gamma: Share
    step_weight: NonNegative
    clip_low: Share
    clip_high: NonNegative
    entropy_coef: Number
    epochs: Count
    minibatches: Count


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
    backend: Literal["fsdp"]
    workers: Count
    packing: Literal["auto", "tree", "flat"]
    token_budget: Count | None
    gradient_checkpointing: bool
    max_logprob_gap: GapLimits


class EvalConfig(Section):
    every: Whole
    episodes: Count


class FaultsConfig(Section):
    retries: Whole
    patience: NonNegative
    sample_timeout: Positive
    learner_timeout: Positive


class ClusterConfig(Section):
    placement: Literal["auto", "apart", "colocated"]
    start_timeout: Positive


class RunConfig(Section):
    dir: Name | None
    steps: Count
    seed: Whole
    save_every: Whole
    keep: Count
    keep_best: bool
    init_from: Name | None
    loggers: list[Literal["console"]]


class Config(Section):
    model: ModelConfig
    tasks: dict[str, Task]
    data: DataConfig
    rollout: RolloutConfig
    engine: EngineConfig
    algorithm: AlgorithmConfig
    optim: OptimConfig
    learner: LearnerConfig
    eval: EvalConfig
    faults: FaultsConfig
    cluster: ClusterConfig
    run: RunConfig

    @property
    def dry_run(self) -> bool:
        """Scripted replies stand in for the model: none is loaded, and nothing is learned."""
        return self.engine.name == "scripted"

    def temperature(self, entry: TrainEntry) -> float:
        return self.rollout.temperature if entry.temperature is None else entry.temperature

    def max_tokens(self, entry: EvalEntry) -> int:
        return entry.max_tokens or self.tasks[entry.task].max_tokens or self.rollout.max_tokens
