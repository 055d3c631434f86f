"""Log-probs and entropies of logits, in float32, without a float32 copy of them all."""

from collections.abc import Iterator
from typing import Any

import torch

_ROWS = 128
_FLOOR = -1e4  # a token that the model rules out would give 0 x -inf


def logprobs_and_entropy(
    logits: torch.Tensor, temperatures: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-prob of each of these tokens in its row; and each row's entropy. Each row has a temperature."""
    return _Scores.apply(logits, temperatures, rows, tokens)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, temperatures: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        picked, entropy = temperatures.new_zeros(len(rows)), temperatures.new_zeros(len(logits))
        for span, logprobs in _by_rows(logits, temperatures):
            own, places = _within(rows, span)
            picked = torch.where(own, logprobs[places, tokens], picked)
            entropy[span] = -logprobs.clamp_(min=_FLOOR).exp().mul_(logprobs).sum(-1)
        ctx.save_for_backward(logits, temperatures, rows, tokens, entropy)
        ctx.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, by_picked: torch.Tensor | None, by_entropy: torch.Tensor | None) -> tuple[Any, ...]:
        logits, temperatures, rows, tokens, entropy = ctx.saved_tensors
        by_picked = temperatures.new_zeros(len(rows)) if by_picked is None else by_picked
        by_row = torch.zeros_like(entropy).index_put_((rows,), by_picked, accumulate=True)
        by_logits = torch.empty_like(logits)
        for span, logprobs in _by_rows(logits, temperatures):
            # A logit moves every log-prob of its row by -p and its own by 1 more, and the entropy by -p (log p + H).
            part, factor = logprobs.exp(), -by_row[span, None]
            if by_entropy is not None:
                factor = (
                    logprobs.clamp_(min=_FLOOR).add_(entropy[span, None]).mul_(-by_entropy[span, None]).add_(factor)
                )
            own, places = _within(rows, span)
            part.mul_(factor).index_put_((places, tokens), by_picked.where(own, 0), accumulate=True)
            by_logits[span] = part.div_(temperatures[span, None])
        return by_logits, None, None, None


def _by_rows(logits: torch.Tensor, temperatures: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    for start in range(0, len(logits), _ROWS):
        span = slice(start, start + _ROWS)
        yield span, (logits[span].float() / temperatures[span, None]).log_softmax(-1)


def _within(rows: torch.Tensor, span: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Which rows lie in the span, and where; the others get its first. Selecting them would make the host wait."""
    own = (span.start <= rows) & (rows < span.stop)
    return own, (rows - span.start).where(own, 0)
