"""The config keys of `env: terminal`. docs/terminal.md describes them."""

from typing import Annotated, Literal

from pydantic import Field

from rollmesh.config.schema import Count, Name, NonNegative, Positive
from rollmesh.harness.settings import EnvSettings

EngineName = Literal["auto", "docker", "podman"]


class Settings(EnvSettings):
    path: Name = "samples"
    root: Name | None = None
    engine: EngineName = "auto"
    network: bool = True
    privileged: bool = False
    variables: dict[str, str] = Field(default_factory=dict)

    commands: Literal["both", "tools", "fenced"] = "both"
    reward: Literal["auto", "share", "all"] = "auto"
    completion_bonus: NonNegative = 0
    background: Literal["keep", "kill"] = "keep"

    # Where these are None, each task's own value holds.
    cpus: Annotated[Positive, Field(ge=0.01)] | None = None
    memory_mb: Annotated[Count, Field(ge=6)] | None = None
    storage_mb: Count | None = None
    build_timeout: Positive | None = None
    agent_timeout: Positive | None = None
    test_timeout: Positive | None = None

    processes: Count = 512
    command_timeout: Positive = 20
    output: Annotated[Count, Field(ge=100, le=50_000)] = 4000
    max_builds: Count = 2
    max_networks: Count = 24
