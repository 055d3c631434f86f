"""The configs of `incident` and `incident_commander`. docs/guides/incidents.md is the guide."""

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
    """What to break, each as `name`, or as `name:service` for another target. The seed picks one."""
    max_steps: Count = 20
    """The default for the task's `max_turns`."""
    context: Names = Field(default=[])
    """The kube context of a real cluster, or a list of them. Without one, the simulator is used."""
    kubeconfig: Name | None = None
    """null is `KUBECONFIG`, or else `~/.kube/config`."""
    patience: Positive = 90
    """Seconds that a change may take to show on a real cluster. Longer is a fault. The task's `timeouts` are raised to
    fit it."""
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
    """The server's tasks, of which the seed picks one."""
    faults: Faults = Field(default=[])
    """As the server's `--inject-fault`: one of these is injected after each reset."""
    real_mode: bool = False
    """Has the server inject the task's own fault into its cluster."""
    max_steps: Count = 20
    """The default for the task's `max_turns`."""
    settle: NonNegative = 120
    """A server's cooldown after a fault, in seconds. A server holds one episode, so each is a machine."""
