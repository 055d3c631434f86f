"""A worker writes its own shard of a checkpoint: from a copy and behind the training, if its host has room for one."""

import logging
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError

from rollmesh.errors import RunError
from rollmesh.learner.backend import rank_and_size
from rollmesh.learner.lockstep import gathered
from rollmesh.learner.model_set import ModelSet
from rollmesh.models.weights import Chunk, copied
from rollmesh.store.checkpoints import PARTS, Files, file_name, write_chunk
from rollmesh.store.full_disk import DiskPatience
from rollmesh.utils.host_memory import free_memory

log = logging.getLogger(__name__)

_HEADROOM = {"cpu": 1.5, "cuda": 2.5}
"""Free memory, in copies. The next update needs some too, and a GPU's state may be offloaded meanwhile."""


class ShardWriter:
    def __init__(self, models: ModelSet, device: str) -> None:
        self._models, self._headroom = models, _HEADROOM[device]
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[Files] = Future()

    def start(self, folder: Path, patience: float) -> bool:
        """Unless a worker cannot see the folder, which is new."""
        hosts, sees = zip(*gathered((socket.gethostname(), folder.is_dir())), strict=True)
        if not all(sees):
            return False
        chunks, disk = self._chunks(), DiskPatience(patience, log.warning)
        on_this_host = self._models.state_bytes() * hosts.count(socket.gethostname()) / len(hosts)
        if self._headroom * on_this_host < free_memory():
            copies = deque((name, copied(chunk)) for name, chunk in chunks)
            self._writing = self._thread.submit(_write, folder, (copies.popleft() for _ in range(len(copies))), disk)
            return True
        log.warning("this host has no room for a copy of the checkpoint, so training waits while it is written")
        self._writing = Future()
        try:
            self._writing.set_result(_write(folder, chunks, disk))
        except (OSError, SafetensorError) as error:
            self._writing.set_exception(error)
            deque(chunks, maxlen=0)  # DeepSpeed's shards take every worker
        return True

    def written(self) -> Files | None:
        """The files of all workers, once they are on disk."""
        writing = self._writing
        shards = gathered((writing.exception() or writing.result()) if writing.done() else None)
        files: Files = {}
        for shard in shards:
            if isinstance(shard, BaseException):
                raise RunError(str(shard))
            files |= shard or {}
        return None if None in shards else files

    def _chunks(self) -> Iterator[tuple[str, Chunk]]:
        chunks = ((part, chunk) for part in PARTS for chunk in self._models.state_shards(part))
        for number, (part, chunk) in enumerate(chunks):
            if chunk:
                yield file_name(part, number, *rank_and_size()), chunk


def _write(folder: Path, chunks: Iterable[tuple[str, Chunk]], disk: DiskPatience) -> Files:
    return {name: write_chunk(chunk, folder / name, disk) for name, chunk in chunks}
