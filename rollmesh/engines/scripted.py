"""The engine for dry runs: it gives the same replies in every episode, and has no weights."""

from collections.abc import Iterable, Sequence

from rollmesh.models.info import ModelInfo
from rollmesh.models.weights import Chunk
from rollmesh.rollout.render import Renderer
from rollmesh.types import Completion, Request


class ScriptedEngine:
    """Replies arrive whole: `max_tokens` counts a model's tokens, and here there is no model."""

    def __init__(self, replies: Sequence[str], model: ModelInfo) -> None:
        renderer = Renderer(model)
        self._replies = [renderer.encode(reply) + model.stop_ids[:1] for reply in replies]
        self._finished: dict[str, Completion] = {}

    def describe(self) -> str:
        return "scripted"

    def add(self, key: str, request: Request) -> None:
        ids = self._replies[min(request.turn, len(self._replies) - 1)]
        self._finished[key] = Completion(ids, (0.0,) * len(ids))

    def step(self) -> dict[str, Completion]:
        finished, self._finished = self._finished, {}
        return finished

    def load(self, chunks: Iterable[Chunk]) -> None:
        """There are no weights to replace."""

    def sleep(self) -> None:
        """It holds no GPU."""

    def wake(self) -> None:
        """It holds no GPU."""
