"""Where one attempt at an episode spends its time."""

import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

from rollmesh.errors import Fault
from rollmesh.types import FailureRecord, ResetResult, Span


class Timeline:
    """It starts when the attempt begins to wait for a slot."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.machine: str | None = None
        self._began = time.time()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self.spans.append(Span(name, start, max(time.time() - start, 0)))

    async def opened(self, resetting: Awaitable[ResetResult]) -> ResetResult:
        """One call may both wait for a slot and reset, so it is the far side that tells how long the reset took."""
        try:
            opening = await resetting
        except Fault as fault:
            self._placed(fault.machine, fault.reset_seconds)
            raise
        self._placed(opening.machine, opening.reset_seconds)
        return opening

    def failure_record(self, message: str) -> FailureRecord:
        if not self.spans:
            self._placed(None, 0)
        record = FailureRecord(message)
        record.machine, record.spans = self.machine, tuple(self.spans)
        return record

    def _placed(self, machine: str | None, reset_seconds: float) -> None:
        waited = max(time.time() - self._began - reset_seconds, 0)
        self.machine = machine
        self.spans.append(Span("waiting", self._began, waited))
        if reset_seconds:
            self.spans.append(Span("resetting", self._began + waited, reset_seconds))
