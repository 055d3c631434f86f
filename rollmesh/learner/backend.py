"""What spreads a network over the workers and trains it. Every worker makes the same calls in the same order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from rollmesh.learner.lockstep import check_peers
from rollmesh.learner.network import Network
from rollmesh.models.transformers_compat import block_class_names


class Backend(ABC):
    network: Network
    forward: Callable[..., tuple[torch.Tensor, ...]]
    """Runs the network."""

    @abstractmethod
    def backward(self, loss: torch.Tensor) -> None:
        """Add to the gradient that of the workers' mean loss."""

    @abstractmethod
    def step(self, rates: Sequence[float]) -> float:
        """One optimizer step, with a rate for each group, unless the gradient is not finite. Returns its norm."""

    @abstractmethod
    def full_tensor(self, parameter: torch.Tensor) -> torch.Tensor:
        """The master copy of a parameter."""

    @abstractmethod
    def optimizer_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """Adam's state for a parameter, whole and by torch's names, so that any backend can take it back."""

    @abstractmethod
    def load(self, parameter: torch.Tensor, key: str, value: torch.Tensor) -> None:
        """Set a part of `optimizer_state`; or, with an empty key, the parameter itself."""

    @abstractmethod
    def offload(self, away: bool) -> None:
        """Leave the GPU to the sampler, or come back."""

    def shard(self, parameter: torch.Tensor) -> torch.Tensor:
        """This worker's rows of `full_tensor`."""
        return own_rows(self.full_tensor(parameter))

    def optimizer_shards(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return {key: own_rows(value) for key, value in self.optimizer_state(parameter).items()}

    def abandon(self) -> None:
        """Drop the gradients, and all that is left of a pass which an exception ended."""
        raise NotImplementedError

    def shape(self, parameter: torch.Tensor) -> torch.Size:
        return parameter.shape


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def rows_of(length: int, rank: int, workers: int) -> slice:
    """As FSDP shares them out. The last workers may get fewer, or none."""
    size = -(-length // workers)
    return slice(min(rank * size, length), min((rank + 1) * size, length))


def own_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A single number is the first worker's."""
    rank, workers = rank_and_size()
    if tensor.ndim:
        return tensor[rows_of(len(tensor), rank, workers)]
    return tensor.new_empty(0) if rank else tensor


def summed(values: torch.Tensor) -> torch.Tensor:
    if rank_and_size()[1] > 1:
        check_peers()
        dist.all_reduce(values)
    return values


def blocks(model: Any, part: Any) -> list[Any]:
    names = block_class_names(model)
    return [module for module in part.modules() if type(module).__name__ in names]


def recompute_blocks(model: Any) -> None:
    """Gradient checkpointing. Transformers' own needs training mode, which would turn dropout on."""
    for block in blocks(model, model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
