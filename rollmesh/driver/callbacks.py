"""The user's functions that the driver calls after each step."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollmesh.errors import RunError
from rollmesh.types import Group
from rollmesh.utils.functions import Function
from rollmesh.utils.redaction import describe

log = logging.getLogger(__name__)


class Callbacks:
    def __init__(self, names: Sequence[str]) -> None:
        self._functions = [Function(name, "callback") for name in names]
        for function in self._functions:
            function.check(("step", "metrics", "groups"))

    async def after_step(self, step: int, metrics: Mapping[str, Any], groups: Sequence[Group]) -> str | None:
        """Call them all. Returns the name of the first that asked to stop."""
        stopping = []
        for function in self._functions:
            try:
                result = function({"step": step, "metrics": dict(metrics), "groups": list(groups)})
                result = await result if inspect.isawaitable(result) else result
            except Exception as error:
                log.exception("%s failed", function.title)
                raise RunError(f"{function.title} failed at step {step}: {describe(error)}") from error
            # Only a truth value asks: a lambda may well return what `write` or `log` did.
            if isinstance(result, bool | np.bool_) and result:
                stopping.append(function.label)
        return stopping[0] if stopping else None
