"""A reply while it is sampled. Every engine asks here what may come next, so that they all give the same replies.

Under a grammar the model still draws from its whole distribution, so the log-prob of each draw is what the learner
computes. A draw that the grammar refuses is recorded, and another token is forced in its place. Where the grammar
leaves no choice, its token is forced without a draw.
"""

import re
from functools import cached_property
from typing import Any

import numpy as np

from rollmesh.models.info import ModelInfo
from rollmesh.rollout.render import Renderer
from rollmesh.types import Completion, Forced, Request

MOST_CHOICES = 1024
"""For a forced token; vLLM takes no more. The lowest ids are kept, which are the single bytes and commonest pieces."""


class Vocabulary:
    """What all replies of one model share. Most runs have no stop string or grammar, and load neither tokenizer."""

    def __init__(self, model: ModelInfo) -> None:
        self.model = model

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.model)

    def matcher(self, grammar: str) -> Any:
        """Raises `ValueError` for a tokenizer that llguidance cannot read."""
        from llguidance import LLMatcher, LLParserLimits

        return LLMatcher(self._for_grammars, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

    @cached_property
    def _for_grammars(self) -> Any:
        from llguidance import LLTokenizer

        if not self.model.stop_ids:
            raise ValueError("the model has no stop token to end it with")
        return LLTokenizer(self.model.tokenizer, eos_token=list(self.model.stop_ids))


class Reply:
    """While it has `choices`, the engine must `force` one of those. Otherwise it lets the reply `take` a draw."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request = request
        self.ids: list[int] = []
        self.choices: list[int] = []
        self.done = False
        self._vocabulary = vocabulary
        self._draws: list[tuple[int, float, int]] = []  # each with its log-prob and its place
        self._matcher: Any = None
        self._allowed: np.ndarray | None = None
        self._refusal = ""
        if request.grammar:
            try:
                self._matcher = vocabulary.matcher(request.grammar)
                self._look_ahead()
            except ValueError as error:
                self._refusal = str(error)

    @property
    def drawn(self) -> int:
        return len(self._draws)

    def take(self, token: int, logprob: float) -> bool:
        """A draw from the whole distribution. Returns whether it has become the next token."""
        self._draws.append((token, logprob, len(self.ids)))
        # A model may have more logits than its tokenizer has tokens.
        if self._allowed is not None and not (token < len(self._allowed) and self._allowed[token]):
            # A reply that may end here does, or a weak model would be led from one call into the next.
            ends = [end for end in self._vocabulary.model.stop_ids if self._allowed[end]]
            self.choices = ends or np.flatnonzero(self._allowed)[:MOST_CHOICES].tolist()
            return False
        self._append(token)
        return True

    def force(self, token: int) -> None:
        self.choices = []
        self._append(token)

    def completion(self) -> Completion:
        drawn, logprobs, places = zip(*self._draws, strict=True)
        forced = None if tuple(self.ids) == drawn else Forced(tuple(self.ids), places)
        return Completion(drawn, logprobs, forced=forced, refusal=self._refusal)

    def _append(self, token: int) -> None:
        ends = self._is_last(token) or bool(self._refusal)
        self.ids.append(token)
        self.done = ends or (bool(self._draws) and self._says_stop_string())
        if self._matcher and not self.done:
            self._matcher.consume_token(token)
            self._look_ahead()

    def _look_ahead(self) -> None:
        self._allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():  # an engine can end a reply only with a token, so one more is drawn
            self._refusal = re.sub(r"^at \d+\(\d+\): ", "", self._matcher.get_error()).partition("\n")[0][:300]
            self._matcher = self._allowed = None
        elif np.count_nonzero(self._allowed) == 1:
            only = int(self._allowed.argmax())
            if self._draws or not self._is_last(only):  # every call has a draw, for its advantage to belong to
                self.choices = [only]

    def _is_last(self, token: int) -> bool:
        return len(self.ids) + 1 == self.request.max_tokens or token in self._vocabulary.model.stop_ids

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
