"""The private parts of torch that rollmesh uses. `tests/models/test_torch_compat.py` fails when one changes."""

import torch


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` by oneDNN, on plain CPU tensors. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
