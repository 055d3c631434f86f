"""Lets a model's output layer run on a slice of its rows at a time, so that a pass's logits never exist all at once."""

import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from rollmesh.models.tree_attention import Judge

log = logging.getLogger(__name__)

ToLogits = Callable[[torch.Tensor], torch.Tensor]
Scorer = Callable[[torch.Tensor, ToLogits], tuple[torch.Tensor, ...]]
"""Reduces rows to a few numbers each, given what turns any slice of them into logits."""


@torch.no_grad()
def slice_head(model: Any, judge: Judge = operator.call) -> bool:
    """Make the output layer take a `Scorer` after its input; unless the model computes its logits in an unknown way."""
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    plain = head.forward

    def adjusted(logits: torch.Tensor) -> torch.Tensor:
        if scale := getattr(config, "logit_scale", None):  # Cohere
            logits = logits * scale
        if divisor := getattr(config, "logits_scaling", None):  # Granite
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
            logits = (logits / cap).tanh() * cap
        return logits

    def gives_the_logits() -> bool:
        inputs = {"input_ids": torch.arange(8, device=model.device)[None], "use_cache": False}
        expected = model(**inputs).logits.float()
        try:
            found = adjusted(head(model.base_model(**inputs).last_hidden_state))
            return torch.allclose(found.float(), expected, atol=1e-6)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, RuntimeError, AttributeError):
            return False

    with _without_recurrence(model):
        same = judge(gives_the_logits)
    if same:
        # Inside the layer's own `forward`, and once a pass: that is when ZeRO-3 gathers its weight, on all workers.
        head.forward = partial(_forward, plain, lambda hidden: adjusted(plain(hidden)))
    else:
        log.warning("this model's logits are not simply its output layer's, so each pass holds all of its logits")
    return same


@contextmanager
def _without_recurrence(model: Any) -> Iterator[None]:
    """The model may be on the host, and Transformers runs recurrent layers on GPU kernels wherever it finds those."""
    decoder = model.get_decoder()
    layers = getattr(decoder, "layers", None)
    if layers is None or not {"linear_attention", "conv"} & set(
        getattr(model.config.get_text_config(), "layer_types", None) or ()
    ):
        yield
        return
    decoder.layers = torch.nn.ModuleList()
    try:
        yield
    finally:
        decoder.layers = layers


def _forward(plain: ToLogits, to_logits: ToLogits, hidden: torch.Tensor, scorer: Scorer | None = None) -> Any:
    return scorer(hidden, to_logits) if scorer else plain(hidden)
