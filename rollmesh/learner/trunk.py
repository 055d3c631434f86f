"""What the passes of a trunk and of its branches hand to each other: keys and values, and their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rollmesh.models.sparse_attention import Sharing

_Kept = dict[Any, list[tuple[torch.Tensor, torch.Tensor]]]
"""By attention layer, its keys and its values: each as computed, and as the leaf that the branches read."""


class Trunk:
    """The trunk's pass has number 0. Its backward pass comes after those of all its `branches`.

    Without `shares`, this worker only keeps to the order of another's collectives.
    """

    def __init__(self, branches: int, shares: bool = True) -> None:
        self._branches, self._shares = branches, shares
        self._kept: _Kept = {}
        self._sums: dict[int, torch.Tensor] = {}
        self._loss: torch.Tensor | None = None

    def sharing(self, number: int, cached: int) -> Sharing | None:
        """For the forward pass with this number, which reads so many of the trunk's nodes."""
        kept = self._kept
        if number == self._branches and not torch.is_grad_enabled():
            self._kept = {}
        if number == 0 and self._shares:
            return partial(_keep, kept)
        return partial(_prepend, kept, cached) if cached else None

    def backward(self, number: int, loss: torch.Tensor, backward: Callable[[torch.Tensor], None]) -> None:
        if number == 0:
            self._loss = loss
            return
        backward(loss)
        pairs = [pair for layer in self._kept.values() for pair in layer]
        for place, (_, leaf) in enumerate(pairs):
            if leaf.grad is not None:  # in bfloat16, a sum over many branches would lose the later ones
                self._sums[place] = self._sums[place].add_(leaf.grad) if place in self._sums else leaf.grad.float()
                leaf.grad = None
        if number == self._branches:
            assert self._loss is not None
            loss = self._loss + sum(
                _with_gradient(pairs[place][0], self._sums.pop(place)) for place in list(self._sums)
            )
            backward(loss)
            self.forget()

    def forget(self) -> None:
        self._kept.clear()  # under gradient checkpointing, the graph of its tensors refers back to it
        self._sums, self._loss = {}, None


def _with_gradient(tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """A number whose gradient by the tensor is this."""
    return (tensor * gradient.to(tensor.dtype)).sum()


def _keep(kept: _Kept, layer: Any, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if layer not in kept:  # else the layer is being recomputed
        kept[layer] = [(own, own.detach().requires_grad_(own.requires_grad)) for own in (key, value)]
    return key, value


def _prepend(kept: _Kept, cached: int, layer: Any, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    pairs = zip(kept[layer], (key, value), strict=True)
    return tuple(torch.cat([leaf[:, :, :cached], own], 2) for (_, leaf), own in pairs)
