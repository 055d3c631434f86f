"""A model that is built as `from_pretrained` builds it, but whose parameters take no memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rollmesh.models.info import empty_model
from rollmesh.models.transformers_compat import kept_in_float32


def skeleton(folder: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Each parameter is `hollow`. Buffers are real, but those that come from the files have yet to be read."""
    model = empty_model(folder, dtype=dtype).eval()
    wide = kept_in_float32(model, dtype)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _assign(model, name, torch.empty_like(buffer, dtype=torch.float32 if name in wide else None, device="cpu"))
    model.initialize_weights()  # computes buffers such as the rotary frequencies; the parameters are on the meta device
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _assign(model, name, buffer.to(device))
    replace_parameters(model, lambda name, old: hollow(old.shape, torch.float32 if name in wide else old.dtype, device))
    return model


def hollow(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One zero, seen in this shape. PEFT and Transformers put new tensors on a parameter's device, so not on meta."""
    return torch.zeros(1, dtype=dtype, device=device).expand(shape)


def replace_parameters(model: Any, make: Callable[[str, Any], torch.Tensor | None]) -> None:
    """Those for which `make` returns a tensor. Tied ones stay tied, and it gets them once, by their first name."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if old not in made:
            new = make(name, old)
            made[old] = old if new is None else nn.Parameter(new, old.requires_grad)
        _assign(model, name, made[old])


def _assign(model: Any, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
