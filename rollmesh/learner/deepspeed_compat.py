"""The private parts of DeepSpeed that rollmesh uses.

`tests/learner/test_deepspeed_compat.py` fails when one changes.
"""

import importlib
import os
from typing import Any

import torch

from rollmesh.errors import RunError
from rollmesh.learner.backend import rank_and_size


def import_deepspeed(device: torch.device) -> Any:
    os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK=str(device.index or 0))
    import deepspeed

    # On CPUs it would compile a shared-memory all-reduce, which takes a C++ compiler and a minute. Gloo does the same.
    _replace(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
    return deepspeed


def relink_optimizer_state(optimizer: Any) -> None:
    """ZeRO-2 links parameters to Adam's state once the first group has stepped, and so misses the other groups."""
    _replace(optimizer, "_hp_optimizer_states_linked", False)
    optimizer._lazy_init_hp_params_optimizer_state()


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter is itself empty while it is not in use."""
    return getattr(parameter, "ds_shape", parameter.shape)


def load_master(optimizer: Any, parameter: Any, key: str | None, value: torch.Tensor) -> None:
    """Set a parameter's float32 master copy from a full tensor; or, with a key, that part of its optimizer state."""
    if not hasattr(parameter, "ds_id"):  # ZeRO-2
        parameter.set_full_hp_param(value, key)
        return
    # ZeRO-3's own setter for full tensors fails on one whose size the workers do not divide.
    rank, workers = rank_and_size()
    shard_size = parameter.ds_tensor.numel()
    padded = torch.nn.functional.pad(value.flatten(), (0, shard_size * workers - value.numel()))
    optimizer.set_local_hp_param(padded.view(workers, shard_size)[rank], parameter, key)


def _replace(owner: Any, name: str, value: Any) -> None:
    """A plain assignment would still succeed after a rename, and do nothing."""
    if not hasattr(owner, name):
        raise RunError(f"this DeepSpeed has no {name}; install a version that rollmesh[deepspeed] allows")
    setattr(owner, name, value)
