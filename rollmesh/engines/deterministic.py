"""`engine.deterministic`: makes a completion a function of the weights and the request, to the last bit.

Rounding depends on the shape of a pass, and so on which requests met in it and which prefixes were cached. Timing
decides both. The one batch composition that no delay, retry or resume can change is a request alone.
"""

from collections import deque
from collections.abc import Iterable
from typing import Protocol

from rollmesh.engines import Discarding, abort_request, close_engine, discard_weights
from rollmesh.models.weights import Chunk
from rollmesh.types import Completion, Request


class CacheResettable(Discarding, Protocol):
    def forget(self) -> None:
        """Let nothing that earlier requests left in a cache serve the next."""


class OneAtATime:
    """An `Engine` that gives another its requests singly."""

    def __init__(self, engine: CacheResettable) -> None:
        self._engine = engine
        self._waiting: deque[tuple[str, Request]] = deque()
        self._running: str | None = None

    def describe(self) -> str:
        return f"{self._engine.describe()}, one request at a time"

    def add(self, key: str, request: Request) -> None:
        self._waiting.append((key, request))

    def abort(self, key: str) -> bool:
        if key != self._running:
            self._waiting = deque(entry for entry in self._waiting if entry[0] != key)
        elif abort_request(self._engine, key):
            self._running = None
        return key != self._running

    def step(self) -> dict[str, Completion]:
        if self._running is None:
            self._running, request = self._waiting.popleft()
            self._engine.forget()
            self._engine.add(self._running, request)
        if finished := self._engine.step():
            self._running = None
        return finished

    def load(self, chunks: Iterable[Chunk]) -> None:
        self._engine.load(chunks)

    def sleep(self) -> None:
        self._engine.sleep()

    def wake(self) -> None:
        self._engine.wake()

    def discard(self) -> bool:
        return discard_weights(self._engine)

    def restore(self, chunks: Iterable[Chunk] | None) -> None:
        self._engine.restore(chunks)

    def close(self) -> None:
        close_engine(self._engine)
