"""The typed configuration. `configs/defaults.yaml` lists every key."""

from rollmesh.config.load import dump_config, load_config, resolve_config
from rollmesh.config.schema import Config, Task

__all__ = ["Config", "Task", "dump_config", "load_config", "resolve_config"]
