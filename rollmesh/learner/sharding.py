"""FSDP2, and moving whole tensors in and out of it. All of this also works in one process without a process group."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def shard(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Put a float32 model on the device, to compute in `dtype`."""
    _, workers = rank_and_size()
    if workers == 1 and dtype == torch.float32:  # nothing to share out or to cast: FSDP would only add copies
        model.to(device)
        return
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (workers,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32),
        "reshard_after_forward": True,  # the root too, or it would keep a copy that loading weights leaves stale
    }
    # A vision tower stays in the root unit, which every pass gathers, with an image or without.
    for block in reversed(_blocks(model, model.get_decoder())):
        fully_shard(block, **options)
    fully_shard(model, **options)  # embeddings and head stay in one unit, so that tied ones stay tied


def recompute_blocks(model: Any) -> None:
    """Gradient checkpointing. Transformers' own needs training mode, which would turn dropout on."""
    for block in _blocks(model, model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def summed(values: torch.Tensor) -> torch.Tensor:
    if rank_and_size()[1] > 1:
        dist.all_reduce(values)
    return values


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a tensor that may be sharded. Every worker must ask."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def laid_out_like(whole: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """A copy of this worker's part of `whole`."""
    whole = whole.to(parameter.device, parameter.dtype)
    if isinstance(parameter, DTensor):
        whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole.clone()


def _blocks(model: Any, part: Any) -> list[Any]:
    names = set(model._no_split_modules or ())
    return [module for module in part.modules() if type(module).__name__ in names]
