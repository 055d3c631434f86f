"""What the configs of environments share."""

from collections.abc import Mapping
from typing import Any

from pydantic import model_validator

from rollmesh.config.explain import nearest
from rollmesh.config.schema import Section


class EnvSettings(Section):
    """Refuses an unknown key with the nearest match."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, config: Any) -> Any:
        if isinstance(config, Mapping) and (unknown := [key for key in config if key not in cls.model_fields]):
            raise ValueError(f"unknown key config.{unknown[0]}{nearest(str(unknown[0]), cls.model_fields)}")
        return config
