"""The calling process is the user's. What a run and its libraries change in it is put back afterwards."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollmesh.actors.ray_compat import VERBOSE_LOGGERS
from rollmesh.errors import Interrupted
from rollmesh.utils.logs import logging_to
from rollmesh.utils.shutdown import restoring_signals


@contextmanager
def borrowed() -> Iterator[Callable[[Path], None]]:
    """Gives what opens the driver's log in a run's log folder. A run that was asked to stop ends as Ctrl-C does."""
    with ExitStack() as exits:
        exits.callback(_set_variables, dict(os.environ))
        exits.callback(gc.set_threshold, *gc.get_threshold())
        for name in ("stdout", "stderr", "excepthook"):
            exits.callback(setattr, sys, name, getattr(sys, name))
        exits.enter_context(restoring_signals())
        try:
            yield lambda logs: exits.enter_context(logging_to(logs / "driver.log", VERBOSE_LOGGERS))
        except Interrupted as error:  # or a loop that tries one setting after another would go on to the next
            raise KeyboardInterrupt(str(error)) from None


def _set_variables(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
