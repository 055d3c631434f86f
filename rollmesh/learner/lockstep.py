"""Keeps a worker that runs out of memory from leaving the others inside a collective.

Before each collective of a pass, the workers vote on the host on whether any of them has failed. One that has failed
votes once, and that meets the next vote of the others, who then stop too. So all start a collective or none does. NCCL
needs this: a collective that one worker misses can be ended only by destroying the process group.
"""

from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from rollmesh.models.torch_compat import all_gather, reduce_scatter


class PeerOutOfMemory(Exception):
    """Another worker ran out of memory."""


def greatest(*numbers: int) -> list[int]:
    """Each number's maximum over the workers. It takes no GPU memory, and does not wait for the GPU."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return list(numbers)
    values = torch.tensor(numbers, device="cpu")
    dist.all_reduce(values, dist.ReduceOp.MAX, _on_hosts(dist.group.WORLD))
    return values.tolist()


def gathered(value: Any) -> list[Any]:
    """Each worker's, likewise on the hosts."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _on_hosts(dist.group.WORLD))
    return values


def check_peers() -> None:
    if greatest(0) != [0]:
        raise PeerOutOfMemory


def stop_peers() -> None:
    """Their next `check_peers` raises."""
    greatest(1)


def check_before_collectives(unit: Any) -> None:
    """For a module that FSDP has sharded. The vote comes after the collective's buffers have been allocated."""
    unit.set_custom_all_gather(_Gather())
    unit.set_custom_reduce_scatter(_Scatter())


@lru_cache(maxsize=1)
def _on_hosts(world: Any) -> Any:
    """The driver bounds each wait, by faults.learner_timeout, which may be longer than gloo's own limit."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=1)) if dist.get_backend(world) == "nccl" else world


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _Gather(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        check_peers()
        return all_gather(output_tensor, input_tensor, **options)


class _Scatter(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        check_peers()
        return reduce_scatter(output_tensor, input_tensor, **options)
