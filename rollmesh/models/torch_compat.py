"""The private parts of torch that rollmesh uses.

`tests/models/test_torch_compat.py` fails when one changes; or, for FSDP's, `tests/learner/test_out_of_memory.py`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

DispatchMode = TorchDispatchMode
flatten, unflatten = tree_flatten, tree_unflatten


# The second names are those of torch 2.11, which the GPU check also runs on.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` by oneDNN, on plain CPU tensors. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def is_in_place(operation: Any) -> bool:
    """Whether an operation that reaches a `DispatchMode` writes to one of its arguments."""
    return operation._schema.is_mutable


def has_result(operation: Any) -> bool:
    return bool(operation._schema.returns)


def is_symbolic() -> bool:
    """Whether torch is working out shapes on its own fake tensors, as it does for sharded ones."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def on_resize(tell: Callable[[torch.UntypedStorage], object]) -> Iterator[None]:
    """Calls `tell` after each `resize_` of a storage, which no `DispatchMode` sees."""
    plain = torch.UntypedStorage.resize_

    def resize_(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        plain(storage, size)
        tell(storage)
        return storage

    torch.UntypedStorage.resize_ = resize_  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.UntypedStorage.resize_ = plain  # type: ignore[method-assign]


@contextmanager
def imagined_workers(workers: int) -> Iterator[None]:
    """A process group in which this is the first worker, and whose collectives send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workers)
    try:
        yield
    finally:
        dist.destroy_process_group()


def reset_fsdp(root: Any) -> None:
    """Reshard all units and forget the pass that an exception ended. All its collectives must be able to finish."""
    top = root._get_fsdp_state()
    if not top._state_ctx.all_states:  # it has never run, and torch's own reset would fail
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # FSDP's other streams may still use the buffers that this frees
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState  # the rest is for torch 2.11

    for state in top._state_ctx.all_states:
        state._training_state = TrainingState.IDLE
        if group := state._fsdp_param_group:
            group._training_state = TrainingState.IDLE
            group._all_gather_result = None
            group._post_forward_indices.clear()
            group.comm_ctx.post_forward_order.clear()
            group.reshard()
    top._state_ctx.iter_forward_root = None
    top._state_ctx.post_backward_final_callback_queued = False
