"""The learner's slice of the config."""

from dataclasses import dataclass, field, fields
from typing import Self

from rollmesh.config.schema import (
    AlgorithmConfig,
    Config,
    CriticConfig,
    EngineConfig,
    FaultsConfig,
    KlConfig,
    LearnerConfig,
    ModelConfig,
    OptimConfig,
    RolloutConfig,
    TeacherConfig,
)


@dataclass(frozen=True)
class LearnerSettings:
    """Its attributes have the names of `Config`'s, so a whole config serves in its place."""

    model: ModelConfig
    algorithm: AlgorithmConfig
    kl: KlConfig
    critic: CriticConfig
    optim: OptimConfig
    learner: LearnerConfig
    rollout: RolloutConfig  # whether tokens can be stale
    engine: EngineConfig  # whether the run must be deterministic
    faults: FaultsConfig  # how long to wait for a worker
    loss_scale: float
    teacher: TeacherConfig = field(default_factory=TeacherConfig)

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(**{key.name: getattr(config, key.name) for key in fields(cls)})
