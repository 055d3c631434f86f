"""The first release's `preflight`, whose callers count on it to change the config that they give it."""

from rollmesh.config import Config
from rollmesh.driver.preflight import Findings, run_preflight
from rollmesh.utils.console import Console


def preflight(config: Config, training: bool, console: Console | None = None) -> Findings:
    found = run_preflight(config, training, console)
    config.tasks.update(found.tasks)
    return found
