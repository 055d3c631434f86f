"""Attention over a tree without a nodes-by-nodes mask: FlexAttention on GPUs, else a block of queries at a time."""

import logging
from collections.abc import Callable
from functools import cache, partial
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
_sdpa = AttentionInterface()["sdpa"]


def outline(ends: torch.Tensor, depths: torch.Tensor, window: int | None) -> torch.Tensor:
    """A mask in three numbers a node: its end, its depth, and the greatest depth that its window leaves out.

    It has four dimensions because Transformers hands such a mask to the attention function untouched.
    """
    return torch.stack([ends, depths, depths - window if window else torch.full_like(depths, -1)])[None, None]


def sees(ends: Any, depths: Any, floors: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    return (key <= query) & (query < ends[key]) & (depths[key] > floors[query])


def block_mask(mask: torch.Tensor) -> BlockMask:
    """An outline as FlexAttention takes it. Which blocks meet follows from each block's extremes."""
    nodes, device = mask.shape[-1], mask.device
    size = nodes + -nodes % BLOCK  # whole blocks, so that short trees need no kernel of their own
    index = torch.arange(size, device=device)
    lone = outline(index + 1, torch.zeros_like(index), None)[..., nodes:]
    ends, depths, floors = (row.clone() for row in torch.cat([mask, lone], -1)[0, 0])

    starts = index[::BLOCK, None]
    end, depth, floor = (row.view(-1, BLOCK).aminmax(dim=1) for row in (ends, depths, floors))
    earlier = starts > starts.T
    some = (starts == starts.T) | (earlier & (end.max > starts) & (depth.max > floor.min[:, None]))
    every = earlier & (end.min >= starts + BLOCK) & (depth.min > floor.max[:, None])

    def listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        flags = blocks[None, None].int()
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    def mask_mod(_batch: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return sees(ends, depths, floors, query, key)

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK, mask_mod)


def flex(query: Any, key: Any, value: Any, mask: BlockMask, scale: float | None = None) -> torch.Tensor:
    nodes = query.shape[2]
    padded = [pad(tensor, (0, 0, 0, -nodes % BLOCK)).contiguous() for tensor in (query, key, value)]
    return _compiled_flex()(*padded, block_mask=mask, scale=scale, enable_gqa=True)[:, :, :nodes]


@cache
def _compiled_flex() -> Callable[..., torch.Tensor]:
    # Uncompiled, it would build the whole score matrix. With `fullgraph`, torch raises rather than fall back to that.
    return torch.compile(flex_attention, fullgraph=True, recompile_limit=64)  # type: ignore[call-overload]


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
    ends, depths, floors = mask[0, 0]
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


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    """Transformers' SDPA, which also takes an outline or a block mask. Inputs are (1, heads, nodes, width)."""
    if isinstance(attention_mask, BlockMask):
        return flex(query, key, value, attention_mask, options.get("scaling")).transpose(1, 2).contiguous(), None
    if attention_mask is None or attention_mask.dtype != torch.long:
        return _sdpa(module, query, key, value, attention_mask, **options)
    ends, depths, floors = attention_mask[0, 0]

    def block(start: int, queries: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        # In depth-first order, a block sees only itself and the ancestors of its first node.
        stop = start + queries.shape[2]
        (seen,) = ((ends[:stop] > start) & (depths[:stop] > floors[start:stop].min())).nonzero(as_tuple=True)
        mask = sees(ends, depths, floors, torch.arange(start, stop, device=seen.device)[:, None], seen)
        return _sdpa(module, queries, key.index_select(2, seen), value.index_select(2, seen), mask, **options)[0]

    run = partial(checkpoint, block, use_reentrant=False) if len(ends) > _KEPT else block
    size = BLOCK if query.is_cpu else 8 * BLOCK
    return torch.cat(
        [run(size * number, tensor, key, value) for number, tensor in enumerate(query.split(size, 2))], 1
    ), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
