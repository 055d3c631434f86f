"""The embedded engine's sequences, and how each one's next token is drawn from the logits."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from rollmesh.engines.reply import Reply, Vocabulary
from rollmesh.types import Completion, Request


class Sequence:
    """`tokens` are the prompt as the cache names it, and then the reply. `path` is the cache's own."""

    def __init__(
        self, key: str, request: Request, prompt: Iterable[int], vocabulary: Vocabulary, device: torch.device
    ) -> None:
        self.key = key
        self.tokens = list(prompt)
        self.request = replace(request, prompt=tuple(self.tokens))
        self.path: list[int] = []
        self.reply = Reply(request, vocabulary)
        self.draws = torch.Generator(device).manual_seed(request.seed)


def advance(sequences: list[Sequence], logits: torch.Tensor) -> dict[str, Completion]:
    """Append exactly one token to each sequence, and return the replies that end with it."""
    for sequence, row, token, logprob in zip(sequences, logits, *_draw(sequences, logits), strict=True):
        reply = sequence.reply
        if reply.choices or not reply.take(token, logprob):
            (chosen,), _ = _draw([sequence], row[None, reply.choices])
            reply.force(reply.choices[chosen])
        sequence.tokens.append(reply.ids[-1])
    return {sequence.key: sequence.reply.completion() for sequence in sequences if sequence.reply.done}


def _draw(sequences: list[Sequence], logits: torch.Tensor) -> tuple[list[int], list[float]]:
    """A token for each sequence, from its own random stream, so that its neighbours do not matter."""
    temperatures = torch.tensor([[sequence.request.temperature] for sequence in sequences], device=logits.device)
    logprobs = (logits.float() / torch.where(temperatures > 0, temperatures, 1)).log_softmax(-1)
    # Gumbel-max. A cumulative sum would be cheaper, but rounding in one logit would then move every rare token's turn.
    scores = logprobs.clone()
    for row, sequence in zip(scores, sequences, strict=True):
        if sequence.request.temperature > 0:
            row -= torch.rand(len(row), generator=sequence.draws, device=row.device).log_().neg_().log_()
    tokens = scores.argmax(-1, keepdim=True)
    drawn = logprobs.gather(-1, tokens)
    if not drawn.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return tokens[:, 0].tolist(), drawn[:, 0].tolist()
