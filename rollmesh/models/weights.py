"""Tensors on their way between processes: NumPy arrays in chunks of bounded size, so that no carrier needs torch."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from rollmesh.errors import Disagreement

if TYPE_CHECKING:
    import torch

Chunk = dict[str, np.ndarray]
"""Tensors by name. NumPy has no bfloat16, so uint16 stands for its bits."""

CHUNK_BYTES = 256 * 2**20


class Published(Chunk):
    """A chunk that knows the version under which the learner published it."""

    def __init__(self, chunk: Chunk, version: int) -> None:
        super().__init__(chunk)
        self.version = version


class WeightSink(Protocol):
    def publish(self, version: int, chunks: Iterable[Chunk]) -> None:
        """Keep a copy of these weights for the sampler. A chunk may be the very memory that the next update changes."""


@runtime_checkable
class ShardSink(Protocol):
    """Leaves each worker's shard of the weights on that worker's node. A `ticket` names one try at publishing."""

    def put(self, chunk: Chunk) -> object:
        """Returns a reference to a copy, which lasts as long as the worker."""

    def add_shard(self, ticket: str, rank: int, workers: int, references: Sequence[object]) -> None: ...

    def commit_shards(self, ticket: str, version: int) -> None: ...


def chunk_names(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """The names in each chunk, given each tensor's bytes."""
    names: list[str] = []
    size = 0
    for name, more in sizes.items():
        if names and size + more > CHUNK_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += more
    if names:
        yield names


def as_shard(tensors: Iterable[tuple[str, "torch.Tensor"]]) -> Chunk:
    """Of one worker's rows of some tensors. It may have none of a small one."""
    return next(to_chunks(((name, rows) for name, rows in tensors if rows.numel()), limit=2**63), {})


def joined(shards: Sequence[Chunk]) -> Chunk:
    """The whole chunk, from all workers' shards in the order of their ranks."""
    if len(shards) == 1:
        return shards[0]
    rows: dict[str, list[np.ndarray]] = {}
    for name, array in (item for shard in shards for item in shard.items()):
        rows.setdefault(name, []).append(array)
    chunk = {name: np.concatenate(parts) if len(parts) > 1 else parts[0] for name, parts in rows.items()}
    versions = [shard.version for shard in shards if isinstance(shard, Published)]
    return Published(chunk, min(versions)) if versions else chunk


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


def copied(chunk: Chunk) -> Chunk:
    copy = {name: array.copy() for name, array in chunk.items()}
    return Published(copy, chunk.version) if isinstance(chunk, Published) else copy


def load_version(load: Callable[[Iterable[Chunk]], None], chunks: Iterable[Chunk], version: int) -> None:
    """Raises `Disagreement` unless all the chunks are of this version, and `load` reads them all.

    In bfloat16, one update changes the log-probs by less than rounding does, so they cannot show a lost one.
    """
    finished = False

    def checked() -> Iterator[Chunk]:
        nonlocal finished
        for chunk in chunks:
            if isinstance(chunk, Published) and chunk.version != version:
                raise Disagreement(f"the sampler was given weights of version {chunk.version} in place of {version}")
            yield chunk
        finished = True

    load(checked())
    if not finished:
        raise Disagreement(f"the engine did not read all of version {version} of the weights")


def exactly(names: Collection[str], chunks: Iterable[Chunk], all_or_none: Collection[str] = ()) -> Iterator[Chunk]:
    """The chunks, which must hold each of these tensors once and no other. Those in `all_or_none` may all be absent."""
    missing = set(names)
    for chunk in chunks:
        if unknown := chunk.keys() - missing:
            raise Disagreement(f"the new weights hold {min(unknown)}, which matches no layer of the sampler's model")
        missing -= chunk.keys()
        yield chunk
    if missing and missing != set(all_or_none):
        raise Disagreement(f"the new weights lack {min(missing)} ({len(missing)} of {len(names)} tensors)")


def is_quantized(parameter: "torch.Tensor") -> bool:
    return hasattr(parameter, "quant_state")
