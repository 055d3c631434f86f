"""The config keys of `env: terminal`. docs/guides/terminal.md is the guide."""

from typing import Annotated, Literal

from pydantic import Field

from rollmesh.config.schema import Count, Name, NonNegative, Positive
from rollmesh.harness.settings import EnvSettings

EngineName = Literal["auto", "docker", "podman"]


class Settings(EnvSettings):
    path: Name = "samples"
    """A task's folder, a folder of them (four levels deep at most), a table, `samples` or `samples:harbor`. Each task
    is a row."""
    root: Name | None = None
    """Where a table's `task_path` starts; null is the table's folder, and then its parent. No row may lead out of
    it."""
    engine: EngineName = "auto"
    """The container engine. `DOCKER_HOST` applies."""
    network: bool = True
    """false cuts episodes off, and true follows the task. Stock tests download pytest. Builds always have the
    network."""
    privileged: bool = False
    """Allows `privileged` and `cap_add` in Compose files, with which a command can reach the host."""
    variables: dict[str, str] = Field(default_factory=dict)
    """Values for `${NAME}` in task files. The host's variables are never used."""

    commands: Literal["both", "tools", "fenced"] = "both"
    """How the model gives commands. With `both`, a reply without tool calls has its fenced commands run."""
    reward: Literal["auto", "share", "all"] = "auto"
    """`auto` is the share of tests passed, or Harbor's reward file. `share` reads pytest's summary in Harbor too, and
    `all` gives 1 or 0."""
    completion_bonus: NonNegative = 0
    """Added to a full pass. SETA's `encourage_completion_reward` is 1."""
    background: Literal["keep", "kill"] = "keep"
    """`kill` restarts the container before the tests, which ends the agent's processes, its servers too."""
    restore_programs: bool = True
    """Before the tests, puts back the image's programs that the test scripts name, if the agent has replaced them."""

    # Where these are None, each task's own value holds.
    cpus: Annotated[Positive, Field(ge=0.01)] | None = None
    """For each container; null is the task's, or else 1."""
    memory_mb: Annotated[Count, Field(ge=6)] | None = None
    """For each container; null is the task's, or else 2048. In terminal-bench, the largest limit in the Compose file
    raises the 2048."""
    storage_mb: Count | None = None
    """Caps each file, and the main container's total without its volumes, which is measured every 10 s. null is the
    task's, or else 10240."""
    build_timeout: Positive | None = None
    """Seconds; null is the task's, or else 600."""
    agent_timeout: Positive | None = None
    """Seconds for all of the agent's calls, without the waits for the model. null is the task's, or else 1800."""
    test_timeout: Positive | None = None
    """Seconds; null is Harbor's, or 4 times terminal-bench's, as in SETA."""

    processes: Count = 512
    """The most processes in each container."""
    command_timeout: Positive = 20
    """Seconds that a call waits, unless it says otherwise."""
    output: Annotated[Count, Field(ge=100, le=50_000)] = 4000
    """Bytes of a call's output that the model sees, from its start and its end."""
    max_builds: Count = 2
    """The most builds at once, across your processes on the host."""
    max_networks: Count = 24
    """The most networks at once, across your processes on the host. Episodes wait their turn."""
