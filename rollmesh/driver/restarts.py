"""How often a run may replace its parts."""

from rollmesh.errors import CannotHeal, Interrupted, RunError
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import Stopper


class Restarts:
    def __init__(self, allowed: int, console: Console, stopper: Stopper) -> None:
        self._allowed, self._console, self._stopper = allowed, console, stopper
        self._in_a_row = self.total = 0

    def spend(self, cause: RunError) -> None:
        """Before a part is replaced. Raises `CannotHeal` if too many have been, and nothing has come of it."""
        if self._stopper.asked:  # the signal may be what ended the part
            raise Interrupted("stopped on request") from cause
        said = str(cause).rstrip(".")
        if self._in_a_row >= self._allowed:
            tried = (
                f"{self._in_a_row} restart(s) have brought no progress" if self._allowed else "no restart is allowed"
            )
            raise CannotHeal(f"{said}; {tried} (faults.restarts)") from None
        self._in_a_row += 1
        self.total += 1
        self._console.warn(f"{said}. Healing: restart {self._in_a_row} of {self._allowed} (faults.restarts)")

    def note_progress(self) -> None:
        """An episode or a step has been recorded for the first time."""
        self._in_a_row = 0
