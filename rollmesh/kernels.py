"""Faster linear layers on AMD CPUs with AVX-512, which oneDNN uses and torch's float32 default (MKL) does not."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch


@cache
def prefers_onednn() -> bool:
    """By CPU and not by timing, so that a machine always rounds the same way. ROLLMESH_ONEDNN=0 or 1 overrides."""
    if not torch.backends.mkldnn.is_available():
        return False
    if choice := os.environ.get("ROLLMESH_ONEDNN"):
        return choice != "0"
    info = Path("/proc/cpuinfo")
    return info.exists() and {"AuthenticAMD", "avx512f"} <= set(info.read_text().split())


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As `torch.nn.functional.linear`."""
    if x.is_cpu and x.dtype == torch.float32 and x.dim() > 1 and x.numel() and prefers_onednn():
        product = _Product.apply(x, weight)
        return product if bias is None else product + bias
    return torch.nn.functional.linear(x, weight, bias)


def speed_up_linears(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(module: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    return linear(x, module.weight, module.bias)


def _times_transposed(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        x, weight = ctx.saved_tensors
        by_weight = None
        if ctx.needs_input_grad[1]:
            by_weight = _times_transposed(grad.flatten(0, -2).t(), x.flatten(0, -2).contiguous().t())
        return _times_transposed(grad, weight.t()), by_weight
