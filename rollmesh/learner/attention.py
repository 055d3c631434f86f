"""Attention masks for tokens laid out as a tree, and the check that a model honours them."""

import logging
from typing import Any

import torch

from rollmesh.learner.tree import Tree, pack
from rollmesh.learner.vision import Vision

log = logging.getLogger(__name__)

_MASKABLE = {"full_attention", "sliding_attention"}


def tree_masks(
    config: Any, sees: torch.Tensor, query_depths: torch.Tensor, key_depths: torch.Tensor, dtype: torch.dtype
) -> Any:
    """What the model takes as `attention_mask`, given which keys each query `sees`.

    A mask that is handed in replaces the model's own sliding window, so the window is applied here, by layer type.
    """

    def additive(window: int | None) -> torch.Tensor:
        allowed = sees & (key_depths[None, :] > query_depths[:, None] - window) if window else sees
        mask = torch.full(sees.shape, torch.finfo(dtype).min, dtype=dtype, device=sees.device)
        return mask.masked_fill_(allowed, 0)[None, None]

    config = config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    masks = {kind: additive(window if kind == "sliding_attention" else None) for kind in kinds}
    return masks if len(masks) > 1 else masks.popitem()[1]


def tree_logits(
    model: Any, tree: Tree, nodes: torch.Tensor, dtype: torch.dtype, vision: Vision | None = None
) -> torch.Tensor:
    """The logits that follow these nodes. `nodes` is on the model's device."""
    tokens, depths, ends = (torch.from_numpy(array).to(nodes.device) for array in (tree.tokens, tree.depths, tree.ends))
    inputs = {}
    if tree.depths[-1] + 1 < len(tree):  # else it is one plain row, which any model takes and runs fastest unmasked
        index = torch.arange(len(tree), device=nodes.device)
        sees = (index[None, :] <= index[:, None]) & (index[:, None] < ends[None, :])
        inputs = {"position_ids": depths[None], "attention_mask": tree_masks(model.config, sees, depths, depths, dtype)}
    if vision and (steps := vision.rotary_steps(tree.tokens)):
        offsets, moves = steps
        inputs["position_ids"] = torch.from_numpy(offsets + tree.sums_above(moves)).to(nodes.device)[:, None]
    logits = model(input_ids=tokens[None], logits_to_keep=nodes, use_cache=False, **inputs).logits[0]
    return logits if len(logits) == len(nodes) else logits[nodes]  # a few models ignore logits_to_keep


@torch.no_grad()
def takes_trees(model: Any) -> bool:
    """Whether a small tree gives the same logits as its sequences do alone. Recurrent layers, for one, do not."""
    config = model.config.get_text_config()
    if not set(getattr(config, "layer_types", None) or ()) <= _MASKABLE:
        return False
    drawn = torch.randint(config.vocab_size, (5, 6), generator=torch.Generator().manual_seed(0)).tolist()
    sequences = [drawn[0] + drawn[1], drawn[0] + drawn[2], drawn[0] + drawn[2][:3] + drawn[3], drawn[4]]

    def logprobs(tree: Tree) -> torch.Tensor:
        return (
            tree_logits(model, tree, torch.arange(len(tree), device=model.device), model.dtype).float().log_softmax(-1)
        )

    (tree,) = pack(sequences, budget=64)
    try:
        together = logprobs(tree)
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
        log.info("the model refuses a tree mask", exc_info=True)
        return False
    difference = max(
        (together[tree.paths[index]] - logprobs(*pack([sequence], budget=64))).abs().mean().item()
        for index, sequence in enumerate(sequences)
    )
    log.info("tree and flat log-probs differ by %g", difference)
    # Rounding in bfloat16 is far coarser, but still below what a leak between branches does to a trained model.
    return difference <= (2e-4 if model.dtype == torch.float32 else 0.1)
