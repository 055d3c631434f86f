"""Tensors that wait on disk, in a file without a name: it goes with the process, however that ends."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from rollmesh.models.weights import from_chunk, to_chunks


class SpilledTensors(Mapping[str, torch.Tensor]):
    def __init__(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._file = tempfile.TemporaryFile(prefix="rollmesh-")  # noqa: SIM115
        self._offsets: dict[str, int] = {}
        for chunk in to_chunks(tensors):
            for name, array in chunk.items():
                self._offsets[name] = self._file.tell()
                np.save(self._file, array)

    def __getitem__(self, name: str) -> torch.Tensor:
        self._file.seek(self._offsets[name])
        return dict(from_chunk({name: np.load(self._file)}))[name]

    def __contains__(self, name: object) -> bool:
        return name in self._offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)
