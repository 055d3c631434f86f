"""The slices of the config that advantages and losses may read. A whole `Config` is each of them."""

from typing import Protocol

from rollmesh.config.schema import AlgorithmConfig, KlConfig, RewardConfig


class LossSettings(Protocol):
    @property
    def algorithm(self) -> AlgorithmConfig: ...
    @property
    def kl(self) -> KlConfig: ...


class AdvantageSettings(LossSettings, Protocol):
    @property
    def reward(self) -> RewardConfig: ...
