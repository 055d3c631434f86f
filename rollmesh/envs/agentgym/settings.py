"""The environment's config."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, field_validator

from rollmesh.config.explain import nearest
from rollmesh.config.schema import Name, Whole
from rollmesh.envs.agentgym.dialects import DIALECTS, Dialect
from rollmesh.envs.agentgym.items import read_items
from rollmesh.harness.http_client import ServerSettings


class Settings(ServerSettings):
    """docs/env-servers.md describes the keys."""

    name: Name
    items: Name | Annotated[list[Whole], Field(min_length=1)] | None = None
    reclaim: bool = True

    @field_validator("name")
    @classmethod
    def _known_server(cls, name: str) -> Any:
        if name.lower() not in DIALECTS:
            raise ValueError(f"no AgentGym server is called {name!r}{nearest(name, DIALECTS)}")
        return name.lower()

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.name]

    def rows(self) -> Sequence[int] | None:
        """The server's number for each of the task's rows."""
        if isinstance(self.items, str):
            return read_items(self.items, self.name)
        return list(dict.fromkeys(self.items)) if self.items else self.dialect.items
