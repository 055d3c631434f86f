"""The configs of `incident` and `incident_commander`. docs/incidents.md describes the keys."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollmesh.config.schema import Count, Name, NonNegative, Positive
from rollmesh.envs.incident.faults import KINDS, Fault
from rollmesh.harness.http_client import ServerSettings
from rollmesh.harness.judge import JudgeSettings
from rollmesh.harness.settings import EnvSettings, Names


def _fault(text: str) -> str:
    Fault.parse(text)
    return text


Faults = Annotated[
    list[Annotated[str, AfterValidator(_fault)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Settings(EnvSettings):
    faults: Faults = Field(default=list(KINDS), min_length=1)
    max_steps: Count = 20
    context: Names = Field(default=[])
    kubeconfig: Name | None = None
    patience: Positive = 90
    judge: JudgeSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _meant_another(cls, config: Any) -> Any:
        if "url" in config:
            raise ValueError("config.url is for an incident-commander server: use `env: incident_commander`")
        if config.get("kubeconfig") and not config.get("context"):
            raise ValueError("config.kubeconfig needs config.context; the current context is never used")
        return config


class CommanderSettings(ServerSettings):
    task_ids: Names = Field(default=[f"task{number}" for number in range(1, 12)], min_length=1)
    faults: Faults = Field(default=[])
    real_mode: bool = False
    max_steps: Count = 20
    settle: NonNegative = 120
