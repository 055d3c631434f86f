"""A worker writes its own shard of a checkpoint: from a copy and behind the training, if its host has room for one."""

import logging
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from rollmesh.learner.backend import rank_and_size
from rollmesh.learner.lockstep import gathered
from rollmesh.learner.model_set import ModelSet
from rollmesh.models.weights import Chunk, copied
from rollmesh.store.checkpoints import PARTS, Files, file_name, write_chunk
from rollmesh.store.full_disk import DiskPatience
from rollmesh.store.receipts import leave_receipt
from rollmesh.utils.host_memory import free_memory

log = logging.getLogger(__name__)

_HEADROOM = {"cpu": 1.5, "cuda": 2.5}
"""Free memory, in copies. The next update needs some too, and a GPU's state may be offloaded meanwhile."""


class ShardWriter:
    def __init__(self, models: ModelSet, device: str) -> None:
        self._models, self._headroom = models, _HEADROOM[device]
        self._thread = ThreadPoolExecutor(1, "checkpoint")

    def start(self, folder: Path, patience: float) -> bool:
        """Unless a worker cannot see the folder, which is new."""
        hosts, sees = zip(*gathered((socket.gethostname(), folder.is_dir())), strict=True)
        if not all(sees):
            return False
        chunks, disk = self._chunks(), DiskPatience(patience, log.warning)
        on_this_host = self._models.state_bytes() * hosts.count(socket.gethostname()) / len(hosts)
        if self._headroom * on_this_host < free_memory():
            copies = deque((name, copied(chunk)) for name, chunk in chunks)
            self._thread.submit(_write, folder, (copies.popleft() for _ in range(len(copies))), disk, *rank_and_size())
        else:
            log.warning("this host has no room for a copy of the checkpoint, so training waits while it is written")
            _write(folder, chunks, disk, *rank_and_size())
            deque(chunks, maxlen=0)  # DeepSpeed's shards take every worker, even one that has failed
        return True

    def _chunks(self) -> Iterator[tuple[str, Chunk]]:
        chunks = ((part, chunk) for part in PARTS for chunk in self._models.state_shards(part))
        for number, (part, chunk) in enumerate(chunks):
            if chunk:
                yield file_name(part, number, *rank_and_size()), chunk


def _write(folder: Path, chunks: Iterable[tuple[str, Chunk]], disk: DiskPatience, rank: int, workers: int) -> None:
    files: Files = {}
    try:
        for name, chunk in chunks:
            files[name] = write_chunk(chunk, folder / name, disk)
        disk.write(lambda: leave_receipt(folder, rank, workers, files))
    except (OSError, SafetensorError) as error:
        log.exception("a checkpoint was not written")
        with suppress(OSError):  # then the driver gives up waiting
            for name in files:  # to make room for the receipt
                (folder / name).unlink()
            leave_receipt(folder, rank, workers, {}, str(error))
