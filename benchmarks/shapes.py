"""Groups of random tokens, shaped as a learner meets them."""

import random
from collections.abc import Sequence

from rollmesh.types import Image, Sample

OBSERVED = 40


def group(
    draw: random.Random,
    prompt: int,
    reply: int,
    turns: int = 1,
    members: int = 8,
    opening: Sequence[int] = (),
    images: tuple[Image, ...] = (),
    observed: int = OBSERVED,
    rewritten: int | None = None,
) -> list[Sample]:
    """Episodes that share `opening` and then `prompt` tokens, and nothing after. Their log-probs are zeros.

    Where replies are `rewritten`, so many other tokens stand for each in the history.
    """

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(draw.choices(range(100, 30_000), k=count))

    shared, samples = (*opening, *tokens(prompt)), []
    for member in range(members):
        context, advantage = shared, draw.uniform(-1, 1)
        for _ in range(turns):
            samples.append(Sample(context, tokens(reply), (0.0,) * reply, 1.0, advantage, 0, member, images))
            context += (samples[-1].sampled if rewritten is None else tokens(rewritten)) + tokens(observed)
    return samples
