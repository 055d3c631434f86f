"""One worker's rows of each of a model's weights, from when they are read until FSDP takes them over."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from rollmesh.learner.backend import rank_and_size, rows_of
from rollmesh.models.skeleton import hollow, replace_parameters
from rollmesh.models.transformers_compat import block_class_names

_ALIGNMENT = 256  # bytes


class Slices:
    """For a `skeleton`'s own parameters. `read` gives rows of one, by its name; without it they are left unset."""

    def __init__(self, model: Any, read: Callable[[str, slice], torch.Tensor] | None, home: torch.device) -> None:
        self._model, self._home = model, home
        self._own: dict[torch.Tensor, torch.Tensor] = {}
        for name, parameter in model.named_parameters():
            rows = rows_of(len(parameter), *rank_and_size())
            own = self._own[parameter] = torch.empty(parameter[rows].shape, dtype=parameter.dtype, device=home)
            if read and len(own):
                own.copy_(read(name, rows))

    @contextmanager
    def gathered_on_use(self) -> Iterator[None]:
        """For passes without gradients, which all workers make together. One block or layer is whole at a time.

        FSDP would hold the embeddings three times over, and compute in bfloat16, which hides what a probe looks for.
        """
        with ExitStack() as hooks:
            for module, parameters in _units(self._model, block_class_names(self._model)):
                if held := [parameter for parameter in parameters if parameter in self._own]:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._gather, held)))
                    hooks.enter_context(module.register_forward_hook(partial(_release, held), always_call=True))
            yield

    @contextmanager
    def handed_over(self) -> Iterator[None]:
        """Inside, the parameters are on the meta device, for FSDP to shard. Then the slices become its shards."""
        own = {name: self._own[one] for name, one in self._model.named_parameters() if one in self._own}
        self._own.clear()

        def on_meta(name: str, old: torch.Tensor) -> torch.Tensor | None:
            return torch.empty(old.shape, dtype=old.dtype, device="meta") if name in own else None

        def shard(name: str, old: DTensor) -> torch.Tensor | None:
            if name not in own:
                return None
            new = DTensor.from_local(
                own.pop(name), old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
            )
            return new.to(self._home)

        replace_parameters(self._model, on_meta)
        yield
        replace_parameters(self._model, shard)

    def _gather(self, parameters: list[nn.Parameter], *_: Any) -> None:
        rank, workers = rank_and_size()
        for parameter, whole in zip(parameters, _empty_like(parameters), strict=True):
            whole[rows_of(len(whole), rank, workers)] = self._own[parameter]
            for source in range(workers):  # in place, where gloo's all-gather would take a second copy
                rows = whole[rows_of(len(whole), source, workers)]
                if workers > 1 and len(rows):
                    dist.broadcast(rows, source)
            parameter.data = whole


def _empty_like(parameters: list[nn.Parameter]) -> Iterator[torch.Tensor]:
    """In one allocation, which malloc gives back to the system. Smaller ones would pile up to the model's size."""
    sizes = [-(-one.nbytes // _ALIGNMENT) * _ALIGNMENT for one in parameters]
    memory = torch.empty(sum(sizes), dtype=torch.uint8, device=parameters[0].device)
    for one, part in zip(parameters, memory.split(sizes), strict=True):
        yield part[: one.nbytes].view(one.dtype).view(one.shape)


def _release(parameters: list[nn.Parameter], *_: Any) -> None:
    for parameter in parameters:
        parameter.data = hollow(parameter.shape, parameter.dtype, parameter.device)


def _units(module: nn.Module, blocks: set[str]) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Each block with all that is in it, and each other module with its own parameters."""
    is_block = type(module).__name__ in blocks
    yield module, list(module.parameters(recurse=is_block))
    if not is_block:
        for child in module.children():
            yield from _units(child, blocks)
