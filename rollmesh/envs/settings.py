"""What the configs of environments share."""

from collections.abc import Mapping
from typing import Any, Self

from rollmesh.config.explain import validated
from rollmesh.config.schema import Section


class EnvSettings(Section):
    """The keys of an environment's `config`."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Raises InputError, which for an unknown key names the nearest match."""
        return validated(cls, config)
