"""A task, whichever format it was read from."""

from dataclasses import dataclass, field
from pathlib import Path

from rollmesh.envs.terminal.compose import Compose


@dataclass(frozen=True)
class Role:
    """How the agent's commands, the tests or the solution are run."""

    user: str | None = None
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TerminalTask:
    """The agent works in the service `main`. Every path in `compose` is real, and inside `folder`."""

    name: str
    folder: Path
    harbor: bool
    instruction: str
    compose: Compose
    main: str
    build_timeout: float = 600
    agent_timeout: float = 1800
    test_timeout: float = 600
    cpus: float = 1
    memory_mb: int = 2048
    storage_mb: int = 10240
    network: bool = True
    same_shell: bool = False
    agent: Role = Role()
    verifier: Role = Role(variables={"TEST_DIR": "/tests"})
    solver: Role = Role()
    """Its variables are filled in only when the solution runs, since no episode needs them."""

    @property
    def secrets(self) -> list[Path]:
        """What the agent must not see."""
        return [self.folder / name for name in ("tests", "run-tests.sh", "solution", "solution.sh", "solution.yaml")]
