"""A reply while it is sampled. Every engine asks here when it ends, so that they all end it at the same token."""

from functools import cached_property

from rollmesh.models.info import ModelInfo
from rollmesh.rollout.render import Renderer
from rollmesh.types import Completion, Request


class Vocabulary:
    """What all replies of one model share. Most runs have no stop string, and never load the tokenizer here."""

    def __init__(self, model: ModelInfo) -> None:
        self.model = model

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.model)


class Reply:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.ids: list[int] = []
        self.done = False
        self._vocabulary = vocabulary
        self._logprobs: list[float] = []

    def take(self, token: int, logprob: float) -> None:
        """The token that the engine has drawn next."""
        self.ids.append(token)
        self._logprobs.append(logprob)
        at_limit = len(self.ids) == self.request.max_tokens
        self.done = at_limit or token in self._vocabulary.model.stop_ids or self._says_stop_string()

    def completion(self) -> Completion:
        return Completion(tuple(self.ids), tuple(self._logprobs))

    def _says_stop_string(self) -> bool:
        if not self.request.stop:
            return False
        # Decoding the whole reply after each token would be quadratic. A token holds at least one byte.
        longest = max(len(stop.encode(errors="replace")) for stop in self.request.stop)
        tail = max(0, len(self.ids) - longest)
        return self._holds_stop_string(tail) and self._holds_stop_string(0)  # the tail may start within a character

    def _holds_stop_string(self, start: int) -> bool:
        before = self.ids[start - 1 : start] if start else self.request.prompt
        text = self._vocabulary.renderer.decode(self.ids[start:], before)
        return any(stop in text for stop in self.request.stop)
