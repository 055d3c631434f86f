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
    """docs/guides/env-servers.md is the guide."""

    name: Name
    """The server's dialect: `webarena`, `textcraft`, `babyai`, `sciworld` or `searchqa`."""
    items: Name | Annotated[list[Whole], Field(min_length=1)] | None = None
    """An AgentItemId file, or a list of item numbers. Each distinct item is a row. null is WebArena's 0 to 811,
    TextCraft's 0 to 543, SciWorld's 0 to 4,638, SearchQA's 51,713 to 221,327, or any seed of BabyAI."""
    reclaim: bool = True
    """Closes or reuses the instances that earlier episodes left. Turn it off where hosts or users share a server."""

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
