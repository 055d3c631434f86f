"""What the configs of environments share."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from rollmesh.config.explain import validated
from rollmesh.config.schema import Name, Section


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


LISTED = BeforeValidator(_listed)
"""One value stands for a list of one."""
Names = Annotated[list[Name], LISTED]


class EnvSettings(Section):
    """The keys of an environment's `config`."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Raises InputError, which for an unknown key names the nearest match."""
        return validated(cls, config)
