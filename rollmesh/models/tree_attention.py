"""Attention masks for tokens laid out as a tree, and the check that a model honours them."""

import logging
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from rollmesh.models import sparse_attention
from rollmesh.models.prefix_tree import Tree, pack
from rollmesh.models.transformers_compat import attention_implementation, set_attention_implementation

log = logging.getLogger(__name__)

Masking = Literal["flex", "blocks", "dense", "none"]
"""How a model is told a tree's shape. The first two need no nodes-by-nodes mask; with the last it reads only rows."""

Judge = Callable[[Callable[[], bool]], bool]
"""Says whether a probe holds: by running it, or also by asking the other workers."""

_MASKABLE = {"full_attention", "sliding_attention"}


def keep_scores_exact(model: Any) -> bool:
    """Whether the model caps its attention scores or has sinks, and was therefore given our attention function.

    SDPA drops a cap without a word, and the eager function that sinks get holds all scores at once.
    """
    config = model.config.get_text_config()
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    if not (getattr(config, "attn_logit_softcapping", None) or has_sinks) or not model.is_backend_compatible():
        return False
    set_attention_implementation(config, sparse_attention.IMPLEMENTATION)
    return True


def choose_masking(model: Any, device: torch.device, dtype: torch.dtype, judge: Judge = operator.call) -> Masking:
    """The best that this model honours. Its attention function is replaced where that needs it."""
    config = model.config.get_text_config()
    if keep_scores_exact(model):
        if takes_trees(model, "blocks", judge):
            return "blocks"
    elif attention_implementation(config) == "sdpa" and model.is_backend_compatible():
        set_attention_implementation(config, sparse_attention.IMPLEMENTATION)
        if takes_trees(model, "blocks", judge):
            flex_works = partial(sparse_attention.flex_works, config, device, dtype)
            return "flex" if device.type == "cuda" and judge(flex_works) else "blocks"
        set_attention_implementation(config, "sdpa")
    return "dense" if takes_trees(model, "dense", judge) else "none"


def tree_masks(
    config: Any, sees: torch.Tensor, query_depths: torch.Tensor, key_depths: torch.Tensor, dtype: torch.dtype
) -> Any:
    """What the model takes as a dense `attention_mask`, given which keys each query `sees`."""

    def additive(window: int | None) -> torch.Tensor:
        allowed = sees & (key_depths[None, :] > query_depths[:, None] - window) if window else sees
        mask = torch.full(sees.shape, torch.finfo(dtype).min, dtype=dtype, device=sees.device)
        return mask.masked_fill_(allowed, 0)[None, None]

    return _by_layer_type(config, additive)


def tree_inputs(
    config: Any,
    tree: Tree,
    masking: Masking,
    device: torch.device,
    dtype: torch.dtype,
    ahead: np.ndarray | None = None,
) -> dict[str, Any]:
    """The arguments with which a model reads this tree. `ahead` is how many of the nodes after it each node sees."""
    tokens, depths, ends = (torch.from_numpy(array).to(device) for array in (tree.tokens, tree.depths, tree.ends))
    inputs = {"input_ids": tokens[None, tree.cached :], "use_cache": False}
    is_row = tree.depths[-1] + 1 == len(tree) and ahead is None and not tree.cached
    windowed = any(window and window <= len(tree) for window in _windows(config).values())
    # Any model takes a plain row, and runs it fastest unmasked; but for a sliding window it would build a dense mask.
    if is_row and not (windowed and masking in ("flex", "blocks")):
        return inputs
    index = torch.arange(len(tokens), device=device)
    lasts = index if ahead is None else index + torch.from_numpy(ahead).to(device)
    outline = partial(sparse_attention.outline, ends, depths, lasts=lasts)
    if masking == "flex" and not tree.cached:
        masks = _by_layer_type(config, lambda window: sparse_attention.block_mask(outline(window)))
    elif masking in ("flex", "blocks"):
        masks = _by_layer_type(config, outline)
    else:
        sees = (index[None, :] <= lasts[:, None]) & (index[:, None] < ends[None, :])
        masks = tree_masks(config, sees, depths, depths, dtype)
    return inputs | {"position_ids": depths[None, tree.cached :], "attention_mask": masks}


def takes_trees(model: Any, masking: Masking = "dense", judge: Judge = operator.call) -> bool:
    """Whether a small tree gives the same logits as its sequences do alone. Recurrent layers, for one, do not."""
    return _windows(model.config).keys() <= _MASKABLE and judge(partial(_tree_equals_rows, model, masking))


@torch.no_grad()
def _tree_equals_rows(model: Any, masking: Masking) -> bool:
    vocabulary = model.config.get_text_config().vocab_size
    drawn = torch.randint(vocabulary, (5, 6), generator=torch.Generator().manual_seed(0)).tolist()
    sequences = [drawn[0] + drawn[1], drawn[0] + drawn[2], drawn[0] + drawn[2][:3] + drawn[3], drawn[4]]

    def logprobs(tree: Tree, masking: Masking) -> torch.Tensor:
        inputs = tree_inputs(model.config, tree, masking, model.device, model.dtype)
        return model(**inputs).logits[0].float().log_softmax(-1)

    (tree,) = pack(sequences, budget=64)
    try:
        together = logprobs(tree, masking)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
        log.info("the model refuses a tree mask (%s)", masking, exc_info=True)
        return False
    difference = max(
        (together[tree.paths[index]] - logprobs(pack([sequence], budget=64)[0], "none")).abs().mean().item()
        for index, sequence in enumerate(sequences)
    )
    log.info("tree and flat log-probs differ by %g (%s)", difference, masking)
    return is_rounding(difference, model.dtype)


@torch.no_grad()
def shares_keys(model: Any) -> bool:
    """Whether each of the model's layers calls a `Sharing` once, as a trunk needs."""
    layers = []

    def note(layer: Any, *keys_and_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        layers.append(layer)
        return keys_and_values

    model.base_model(input_ids=torch.arange(2, device=model.device)[None], use_cache=False, sharing=note)
    return len(layers) == len(set(layers)) == model.config.get_text_config().num_hidden_layers


def is_rounding(difference: float, dtype: torch.dtype) -> bool:
    """Whether two ways to compute log-probs agree, given their mean difference."""
    # Rounding in bfloat16 is far coarser, but still below what a leak between branches does to a trained model.
    return difference <= (2e-4 if dtype == torch.float32 else 0.1)


def _by_layer_type(config: Any, mask: Callable[[int | None], Any]) -> Any:
    """A mask that is handed in replaces the model's own sliding window, so each type of layer gets one with its own."""
    masks = {kind: mask(window) for kind, window in _windows(config).items()}
    return masks if len(masks) > 1 else masks.popitem()[1]


def _windows(config: Any) -> dict[str, int | None]:
    config = config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return {kind: window if kind == "sliding_attention" else None for kind in kinds}
