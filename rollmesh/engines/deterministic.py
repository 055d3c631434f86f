"""`engine.deterministic`: makes a completion a function of the weights and the request, to the last bit.

Rounding depends on the shape of a pass, and so on which requests met in it and which prefixes were cached. Timing
decides both. The one batch composition that no delay, retry or resume can change is a request alone.
"""

from collections import deque
from collections.abc import Iterable
from typing import Protocol

from rollmesh.engines import Engine, close_engine
from rollmesh.models.weights import Chunk
from rollmesh.types import Completion, Request


class CacheResettable(Engine, Protocol):
    def forget(self) -> None:
        """Let nothing that earlier requests left in a cache serve the next."""


class OneAtATime:
    """An `Engine` that gives another its requests singly."""

    def __init__(self, engine: CacheResettable) -> None:
        self._engine = engine
        self._waiting: deque[tuple[str, Request]] = deque()
        self._busy = False

    def describe(self) -> str:
        return f"{self._engine.describe()}, one request at a time"

    def add(self, key: str, request: Request) -> None:
        self._waiting.append((key, request))

    def step(self) -> dict[str, Completion]:
        if not self._busy:
            self._engine.forget()
            self._engine.add(*self._waiting.popleft())
        finished = self._engine.step()
        self._busy = not finished
        return finished

    def load(self, chunks: Iterable[Chunk]) -> None:
        self._engine.load(chunks)

    def sleep(self) -> None:
        self._engine.sleep()

    def wake(self) -> None:
        self._engine.wake()

    def close(self) -> None:
        close_engine(self._engine)
