"""Faster linear layers on CPUs.

On AMD's, oneDNN beats torch's float32 default (MKL) at most products. Without AVX-512, torch's bfloat16 products are
ten times as slow as its float32 ones.
"""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from rollmesh.models.torch_compat import onednn_linear

_FEW_ROWS = 64


@cache
def prefers_onednn() -> bool:
    """By CPU and not by timing, so that a machine always rounds the same way. ROLLMESH_ONEDNN=0 or 1 overrides."""
    if not torch.backends.mkldnn.is_available():
        return False
    if choice := os.environ.get("ROLLMESH_ONEDNN"):
        return choice != "0"
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As `torch.nn.functional.linear`."""
    if x.is_cpu and x.dtype == torch.float32 and x.dim() > 1 and x.numel() and prefers_onednn():
        product = _Product.apply(x, weight) if torch.is_grad_enabled() else _product(x, weight)
        return product if bias is None else product + bias
    if x.is_cpu and x.dtype == weight.dtype == torch.bfloat16 and x.shape[:-1].numel() > 8 and _has_only_avx2():
        return _Widened.apply(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def speed_up_linears(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _has_only_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def _forward(module: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    return linear(x, module.weight, module.bias)


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows = x.flatten(0, -2)
    if len(rows) > _FEW_ROWS:
        return onednn_linear(x, weight)
    # Both libraries repack their right operand at every call. When decoding, doing that to the weight costs most.
    if weight.shape[1] > weight.shape[0]:  # with long sums and few rows, oneDNN falls behind
        product = torch.nn.functional.linear(weight, rows.contiguous())
    else:
        product = onednn_linear(weight, rows.t().contiguous().t())
    return product.t().view(*x.shape[:-1], -1).clone(memory_format=torch.contiguous_format)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        x, weight = ctx.saved_tensors
        # With transposed operands oneDNN wins only by AVX-512, which MKL leaves unused on these CPUs.
        times = onednn_linear if _has_avx512() else torch.nn.functional.linear
        by_weight = None
        if ctx.needs_input_grad[1]:
            by_weight = times(grad.flatten(0, -2).t(), x.flatten(0, -2).contiguous().t())
        return times(grad, weight.t()), by_weight


class _Widened(torch.autograd.Function):
    """A bfloat16 product as any kernel makes it: summed in float32, and rounded once."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x.float(), weight.float(), None if bias is None else bias.float()).bfloat16()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2).float()
        by_weight = (rows.t() @ x.flatten(0, -2).float()).bfloat16() if ctx.needs_input_grad[1] else None
        by_bias = rows.sum(0).bfloat16() if ctx.needs_input_grad[2] else None
        return (grad.float() @ weight.float()).bfloat16(), by_weight, by_bias
