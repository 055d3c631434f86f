"""An episode's calls as the learner saw them: which tokens were context, and which were sampled and trained."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from rollmesh.config.schema import AlgorithmConfig, ModelConfig
from rollmesh.viewer.records import StoredCall, StoredEpisode
from rollmesh.viewer.run import Batch, RunView

_SHADES = (0.9, 0.5, 0.2, 0.05)  # a token takes one more shade for each of these that its probability is below


class Token(NamedTuple):
    """Its `kind` is sampled, forced or refused. One that was refused was sampled, and is no part of the reply."""

    id: int
    text: str
    probability: float | None
    kind: str = "sampled"

    @property
    def shade(self) -> int:
        return 0 if self.probability is None else sum(self.probability < limit for limit in _SHADES)


@dataclass(frozen=True)
class Decoded:
    """`branches` says that it leaves its parent part-way, or is not the first to go on from there."""

    call: StoredCall
    context: str
    tokens: list[Token]
    branches: bool
    untrained: str | None


def decode_calls(run: RunView, batch: Batch, episode: StoredEpisode, tokenizer: Any | None) -> list[Decoded]:
    decoded, lengths, continued = [], {}, set()
    for number, call in enumerate(episode.calls):
        lengths[number] = call.shared + len(call.prompt) + len(call.reply)
        branches = call.parent is not None and (call.parent in continued or call.shared < lengths.get(call.parent, 0))
        continued.add(call.parent)
        context, pieces = _texts(tokenizer, call)
        tokens = list(_tokens(tokenizer, call, pieces))
        decoded.append(Decoded(call, context, tokens, branches, _untrained(run, batch, call)))
    return decoded


def tokenizer_of(run: RunView) -> Any | None:
    """The one file that is read outside a run folder: the tokenizer.json of its model, if this host has that."""
    if run.dry:
        return _stand_in()
    model = str(run.settings.get("model.path"))
    try:
        if os.path.isabs(model):
            path = os.path.join(model, "tokenizer.json")
        else:
            from huggingface_hub import try_to_load_from_cache

            path = str(try_to_load_from_cache(model, "tokenizer.json"))
        return _load(path, os.path.getmtime(path)) if os.path.isabs(path) and os.path.isfile(path) else None
    except Exception:  # `tokenizers` raises nothing narrower
        return None


@lru_cache(4)
def _load(path: str, _changed: float) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(path)


@lru_cache(1)
def _stand_in() -> Any:
    from tokenizers import Tokenizer

    from rollmesh.models.info import stand_in_model

    return Tokenizer.from_str(stand_in_model(ModelConfig.model_construct(max_context=None)).tokenizer)


def _tokens(tokenizer: Any | None, call: StoredCall, pieces: list[str]) -> Iterator[Token]:
    chances = [math.exp(min(logprob, 0)) for logprob in call.logprobs] + [None] * len(call.sampled)
    places = call.forced.places if call.forced else range(len(call.sampled))
    draws = {place: (id, chance) for place, id, chance in zip(places, call.sampled, chances, strict=False)}
    for place, (id, piece) in enumerate(zip(call.reply, pieces, strict=False)):
        drawn, chance = draws.get(place, (None, None))
        if drawn is not None and drawn != id:
            text = tokenizer.decode([drawn], False) if tokenizer and _knows(tokenizer, drawn) else f" {drawn}"
            yield Token(drawn, text, chance, "refused")
        yield Token(id, piece, chance) if drawn == id else Token(id, piece, None, "forced")


def _knows(tokenizer: Any, id: int) -> bool:
    return 0 <= id < 2**32 and bool(tokenizer.id_to_token(id))


def _texts(tokenizer: Any | None, call: StoredCall) -> tuple[str, list[str]]:
    """The new context, and a piece for each token of the reply. Ids stand in where the tokenizer lacks one of them."""
    if not tokenizer or not all(_knows(tokenizer, id) for id in {*call.prompt, *call.reply}):
        return " ".join(map(str, call.prompt)), [f" {id}" for id in call.reply]
    from tokenizers.decoders import DecodeStream

    # A token's text depends on its neighbours: a character may take several, and a first one loses its space.
    stream = DecodeStream(skip_special_tokens=False)
    try:
        pieces = [stream.step(tokenizer, id) or "" for id in [*call.prompt[-1:], *call.reply]]
    except Exception:  # a later byte changed what an earlier one meant
        pieces = [tokenizer.decode([id], skip_special_tokens=False) for id in call.reply]
    return tokenizer.decode(call.prompt, skip_special_tokens=False), pieces[len(pieces) - len(call.reply) :]


def _untrained(run: RunView, batch: Batch, call: StoredCall) -> str | None:
    if batch.evaluation:
        return "evaluation is not trained on"
    if run.dry:
        return "a dry run has no learner"
    if call.advantage is None:
        return "its group was filtered out"
    warmup = run.settings.get("critic.warmup_steps")
    algorithm = AlgorithmConfig.model_construct(name=run.settings.get("algorithm.name"))
    if algorithm.has_critic and isinstance(warmup, int) and batch.step <= warmup:
        return "only the critic learns in this step"
    return None
