"""Finds the tensors that an object holds, also those that are neither parameters nor buffers."""

import gc
from collections.abc import Iterator

import torch

_FOLLOWED = (dict, list, tuple, set, torch.nn.Module)


def held_memory(root: object, package: str) -> dict[int, torch.Tensor]:
    """The bytes of each storage, by address. The search goes through containers, layers and the package's objects."""
    storages = (tensor.untyped_storage() for tensor in _tensors(root, package) if tensor.layout == torch.strided)
    return {
        storage.data_ptr(): torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for storage in storages
        if storage.device.type != "meta"
    }


def _tensors(root: object, package: str) -> Iterator[torch.Tensor]:
    seen, waiting = {id(root)}, [root]
    while waiting:
        for held in gc.get_referents(waiting.pop()):
            kind = type(held)
            if issubclass(kind, torch.Tensor):
                yield held
            elif id(held) not in seen and (issubclass(kind, _FOLLOWED) or kind.__module__.startswith(package)):
                seen.add(id(held))
                waiting.append(held)
