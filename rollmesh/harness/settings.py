"""What the configs of environments share."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from rollmesh.config.explain import validated
from rollmesh.config.schema import Name, Section
from rollmesh.errors import InputError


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


def need_extra(extra: str, *modules: str) -> None:
    """Refuse an environment whose packages are not installed."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(f"it needs the package {missing[0]}; run `pip install 'rollmesh[{extra}]'`")
