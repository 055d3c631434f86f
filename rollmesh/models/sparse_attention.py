"""Attention over a tree without a nodes-by-nodes mask: FlexAttention on GPUs, else a block of queries at a time."""

import logging
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from rollmesh.models.prefix_tree import pack

log = logging.getLogger(__name__)

IMPLEMENTATION = "rollmesh_tree"
BLOCK = 128
_KEPT = 1024  # in a larger tree, each block's keys and mask are made again for the backward pass, and not kept
_RECOMPILES = 64
_stock_sdpa = AttentionInterface()["sdpa"]

Sharing = Callable[[Any, torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]
"""Takes an attention layer with its keys and values, and returns those to attend to, with any of a trunk's first."""


def outline(
    ends: torch.Tensor, depths: torch.Tensor, window: int | None, lasts: torch.Tensor | None = None
) -> torch.Tensor:
    """A mask in four numbers a node: its end, its depth, the greatest depth that its window leaves out, and its last.

    That is the last node that it sees: itself, but for the features of an image that see each other. The mask has four
    dimensions because Transformers hands such a mask to the attention function untouched.
    """
    floors = depths - window if window else torch.full_like(depths, -1)
    lasts = torch.arange(len(ends), device=ends.device) if lasts is None else lasts
    return torch.stack([ends, depths, floors, lasts])[None, None]


def sees(
    ends: Any, depths: Any, floors: Any, query: torch.Tensor, key: torch.Tensor, lasts: Any = None
) -> torch.Tensor:
    last = query if lasts is None else lasts[query]
    return (key <= last) & (query < ends[key]) & (depths[key] > floors[query])


def block_mask(mask: torch.Tensor) -> BlockMask:
    """An outline as FlexAttention takes it. Which blocks meet follows from each block's extremes."""
    nodes, device = mask.shape[-1], mask.device
    size = nodes + -nodes % BLOCK  # whole blocks, so that short trees need no kernel of their own
    index = torch.arange(size, device=device)
    lone = outline(index + 1, torch.zeros_like(index), None)[..., nodes:]
    ends, depths, floors, lasts = (row.clone() for row in torch.cat([mask, lone], -1)[0, 0])

    starts = index[::BLOCK, None]
    end, depth, floor, last = (row.view(-1, BLOCK).aminmax(dim=1) for row in (ends, depths, floors, lasts))
    earlier = starts > starts.T
    within_reach = ~earlier & (last.max[:, None] >= starts.T)
    some = within_reach | (earlier & (end.max > starts) & (depth.max > floor.min[:, None]))
    every = earlier & (end.min >= starts + BLOCK) & (depth.min > floor.max[:, None])

    def listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        flags = blocks[None, None].int()
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    def mask_mod(_batch: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return sees(ends, depths, floors, query, key, lasts)

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK, mask_mod)


def flex(query: Any, key: Any, value: Any, mask: BlockMask, scale: float | None = None) -> torch.Tensor:
    nodes = query.shape[2]
    padded = [pad(tensor, (0, 0, 0, -nodes % BLOCK)).contiguous() for tensor in (query, key, value)]
    with torch.compiler.config.patch(recompile_limit=_RECOMPILES):  # type: ignore[attr-defined]
        return _compiled_flex()(*padded, block_mask=mask, scale=scale, enable_gqa=True)[:, :, :nodes]


@cache
def _compiled_flex() -> Callable[..., torch.Tensor]:
    # Uncompiled, it would build the whole score matrix. With `fullgraph`, torch raises rather than fall back to that.
    return torch.compile(flex_attention, fullgraph=True)


def flex_error(config: Any, device: torch.device, dtype: torch.dtype, window: int | None = None) -> float:
    """How far FlexAttention is from a dense mask, relatively, on a small tree with this model's heads.

    It is the worst of the output and the three gradients. On CPUs FlexAttention has no backward pass.
    """
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    (tree,) = pack([[0] * 300 + [1] * 150, [0] * 300 + [2] * 40, [0] * 70 + [3] * 200], budget=1024)
    mask = outline(torch.from_numpy(tree.ends).to(device), torch.from_numpy(tree.depths).to(device), window)
    draws, backward = torch.Generator().manual_seed(0), device.type != "cpu"
    shapes = [(1, count, len(tree), width) for count in (heads, heads, shared, shared)]
    weights, *inputs = (torch.randn(shape, generator=draws).to(device, dtype) for shape in shapes)

    def results(attend: Callable[..., torch.Tensor], kind: torch.dtype) -> list[torch.Tensor]:
        own = [tensor.to(kind, copy=True).requires_grad_(backward) for tensor in inputs]
        output = attend(*own)
        return [output.detach(), *(torch.autograd.grad(output, own, weights.to(kind)) if backward else ())]

    index = torch.arange(len(tree), device=device)
    ends, depths, floors, _ = mask[0, 0]
    dense = sees(ends, depths, floors, index[:, None], index)
    expected = results(partial(scaled_dot_product_attention, attn_mask=dense, enable_gqa=True), torch.float32)
    found = results(partial(flex, mask=block_mask(mask)), dtype)
    errors = [(tensor - right).norm() / right.norm() for tensor, right in zip(found, expected, strict=True)]
    return torch.stack(errors).max().item()


def flex_works(config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Compiling it needs Triton, a C compiler, and heads that fit this GPU."""
    try:
        error = flex_error(config, device, dtype)
    except Exception:
        log.warning("FlexAttention does not run here, so attention goes by blocks, which is slower", exc_info=True)
        return False
    works = error <= (1e-4 if dtype == torch.float32 else 0.02)
    log.log(logging.INFO if works else logging.WARNING, "FlexAttention differs from a dense mask by %g", error)
    return works


def _lacks_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and (dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0))


def _sdpa(module: Any, query: Any, key: Any, value: Any, *arguments: Any, **options: Any) -> tuple[Any, None]:
    """Transformers' SDPA, in linear memory.

    Without a mask, it leaves heads that share keys to torch. On CUDA only two kernels take those: flash, and the one
    that holds all scores at once. Where flash cannot run, each head gets its own keys, for the memory-efficient kernel.
    """
    groups = getattr(module, "num_key_value_groups", 1)
    if groups > 1 and options.get("cache") is None and _lacks_flash(query.device, query.dtype):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return _stock_sdpa(module, query, key, value, *arguments, **options)


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    """Transformers' SDPA, which also takes an outline or a block mask, and honours a cap on the scores and sinks.

    Inputs are (rows, heads, nodes, width). A model hands on the `sharing` that it was called with.
    """
    if sharing := options.pop("sharing", None):
        key, value = sharing(module, key, value)
    cached = key.shape[2] - query.shape[2]  # the queries are the last of the keys
    needs_scores = bool(options.get("softcap")) or options.get("s_aux") is not None
    if isinstance(attention_mask, BlockMask):
        if needs_scores:
            raise NotImplementedError("this model caps its attention scores or has sinks, in a way that is not known")
        return flex(query, key, value, attention_mask, options.get("scaling")).transpose(1, 2).contiguous(), None
    is_outline = attention_mask is not None and attention_mask.dtype == torch.long
    if not (is_outline or needs_scores):
        return _sdpa(module, query, key, value, attention_mask, **options)

    def block(start: int, queries: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        stop = start + queries.shape[2]
        if is_outline:
            seen, mask = _seen_by(attention_mask, cached + start, cached + stop)
            key, value = key.index_select(2, seen), value.index_select(2, seen)
        elif attention_mask is None:  # causal
            key, value = key[:, :, : cached + stop], value[:, :, : cached + stop]
            mask = torch.ones(stop - start, cached + stop, dtype=torch.bool, device=key.device).tril(cached + start)
        else:
            mask = attention_mask[:, :, start:stop]
        if needs_scores:
            return _by_scores(queries, key, value, mask, options)
        return _sdpa(module, queries, key, value, mask, **options)[0]

    again = torch.is_grad_enabled() and (needs_scores or key.shape[2] > _KEPT)
    run = partial(checkpoint, block, use_reentrant=False) if again else block
    size = BLOCK if query.is_cpu or needs_scores else 8 * BLOCK
    return torch.cat(
        [run(size * number, tensor, key, value) for number, tensor in enumerate(query.split(size, 2))], 1
    ), None


def _seen_by(mask: torch.Tensor, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys that a block of an outline's queries may see, and which query sees which."""
    ends, depths, floors, lasts = mask[0, 0]
    # In depth-first order, a block sees only the ancestors of its first node, itself, and the rest of an image.
    reached = torch.arange(len(ends), device=mask.device) <= lasts[start:stop].max()
    (seen,) = (reached & (ends > start) & (depths > floors[start:stop].min())).nonzero(as_tuple=True)
    return seen, sees(ends, depths, floors, torch.arange(start, stop, device=mask.device)[:, None], seen, lasts)


def _by_scores(query: Any, key: Any, value: Any, mask: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """Attention written out. A sink is one more score for each head, which takes weight and has no value."""
    rows, heads, nodes, width = query.shape
    grouped = query.reshape(rows, key.shape[1], -1, width)  # the heads that share keys, as further queries
    scores = (grouped @ key.mT).view(rows, heads, nodes, -1).float() * (options.get("scaling") or width**-0.5)
    if cap := options.get("softcap"):
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if (sinks := options.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.float().view(1, heads, 1, 1).expand(rows, heads, nodes, 1)], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return (weights.reshape(*grouped.shape[:3], -1) @ value).view(rows, heads, nodes, -1).transpose(1, 2)


AttentionInterface.register("sdpa", _sdpa)  # for the models that keep their own attention, such as recurrent ones
AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
