"""Runs the learner's weights as the stock model does, for the comparison at the start of a run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from rollmesh.learner.network import Network
from rollmesh.models.transformers_compat import attention_implementation, set_attention_implementation

_IMPLEMENTATION = "rollmesh_eager"
_QUERIES = 256


@contextmanager
def as_stock_model(network: Network) -> Iterator[None]:
    """Plain rows, under the model's own masks and its own eager attention, which is what defines it."""
    config = network.model.config.get_text_config()
    masking, implementation = network.masking, attention_implementation(config)
    sliced = hasattr(sys.modules[type(network.model.get_decoder()).__module__], "eager_attention_forward")
    network.masking = "none"
    if sliced:  # else the model chose its attention when it was built
        set_attention_implementation(config, _IMPLEMENTATION)
    try:
        yield
    finally:
        network.masking = masking
        set_attention_implementation(config, implementation)


def _attend(module: Any, query: torch.Tensor, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, None]:
    """A few queries at a time, since all scores of one layer take gigabytes at 4,096 tokens.

    In float32, as fused kernels keep them: Qwen2's scores are so large that bfloat16 would make this the wrong side.
    """
    eager = sys.modules[type(module).__module__].eager_attention_forward
    parts = zip(query.float().split(_QUERIES, 2), mask.split(_QUERIES, 2), strict=True)
    outputs = [eager(module, queries, key.float(), value.float(), rows, **options)[0] for queries, rows in parts]
    return torch.cat(outputs, 1).to(query.dtype), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)
