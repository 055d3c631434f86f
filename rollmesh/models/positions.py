"""How long a context may get before a token's log-prob depends on more than the tokens before it."""

from typing import Any


def longest_context(config: Any) -> int | None:
    """For a language model's config; None if it states no limit.

    Once any position of a pass is past LongRoPE's original length, Transformers takes other rotary factors for all
    positions, while vLLM takes them for a whole engine or not at all. They agree only up to that length. Dynamic
    scaling starts beyond `max_position_embeddings`, and so is never reached.
    """
    rotary = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [own for own in rotary.values() if isinstance(own, dict)]
    limits = [
        own["original_max_position_embeddings"]
        for own in by_layer_type or [rotary]
        if own.get("rope_type") == "longrope"
    ]
    return min(filter(None, [getattr(config, "max_position_embeddings", None), *limits]), default=None)
