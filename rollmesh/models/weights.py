"""Tensors on their way between processes: NumPy arrays in chunks of bounded size, so that no carrier needs torch."""

import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    import torch

Chunk = dict[str, np.ndarray]
"""Tensors by name. NumPy has no bfloat16, so uint16 stands for its bits."""

CHUNK_BYTES = 256 * 2**20


class WeightSink(Protocol):
    def publish(self, version: int, chunks: Iterable[Chunk]) -> None:
        """Keep a copy of these weights for the sampler. A chunk may be the very memory that the next update changes."""


def to_chunks(tensors: Iterable[tuple[str, "torch.Tensor"]], limit: int = CHUNK_BYTES) -> Iterator[Chunk]:
    """Chunks of at most `limit` bytes, or of one larger tensor. They may share memory with the tensors."""
    import torch

    chunk: Chunk = {}
    size = 0
    for name, tensor in tensors:
        if chunk and size + tensor.nbytes > limit:
            yield chunk
            chunk, size = {}, 0
        tensor = tensor.detach().cpu().contiguous()
        chunk[name] = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
        size += tensor.nbytes
    if chunk:
        yield chunk


def from_chunk(chunk: Chunk) -> Iterator[tuple[str, "torch.Tensor"]]:
    """The chunk's tensors, sharing its memory, which may be the object store's: copy from them, never into them."""
    import torch

    for name, array in chunk.items():
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about that read-only memory
            tensor = torch.from_numpy(array)
        yield name, tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def is_quantized(parameter: "torch.Tensor") -> bool:
    return hasattr(parameter, "quant_state")
