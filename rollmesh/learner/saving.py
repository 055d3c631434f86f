"""A worker writes its own shard of a checkpoint: from a copy and behind the training, if its host has room for one."""

import logging
import socket
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from rollmesh.learner.backend import rank_and_size
from rollmesh.learner.lockstep import gathered
from rollmesh.learner.model_set import ModelSet
from rollmesh.models.weights import Chunk, copied
from rollmesh.store.checkpoints import PARTS, Files, file_name, write_chunk
from rollmesh.store.full_disk import DiskPatience
from rollmesh.store.receipts import leave_receipt
from rollmesh.store.s3.client import BucketError
from rollmesh.store.s3.shards import ShardBucket
from rollmesh.utils.host_memory import free_memory

log = logging.getLogger(__name__)

_HEADROOM = {"cpu": 1.5, "cuda": 2.5}
"""Free memory, in copies. The next update needs some too, and a GPU's state may be offloaded meanwhile."""


class ShardWriter:
    def __init__(self, models: ModelSet, device: str) -> None:
        self._models, self._headroom = models, _HEADROOM[device]
        self._thread = ThreadPoolExecutor(1, "checkpoint")

    def start(self, folder: Path, patience: float, bucket: ShardBucket | None = None) -> bool:
        """Into the folder, which is new; or into the `bucket`, if there is one. Unless a worker cannot reach that."""
        reaches = bucket.is_writable(rank_and_size()[0]) if bucket else folder.is_dir()
        hosts, all_reach = zip(*gathered((socket.gethostname(), reaches)), strict=True)
        if not all(all_reach):
            return False
        chunks, write = self._chunks(), partial(_send, bucket) if bucket else partial(_write, folder)
        on_this_host = self._models.state_bytes() * hosts.count(socket.gethostname()) / len(hosts)
        if self._headroom * on_this_host < free_memory():
            copies = deque((name, copied(chunk)) for name, chunk in chunks)
            self._thread.submit(write, (copies.popleft() for _ in range(len(copies))), patience, *rank_and_size())
        else:
            log.warning("this host has no room for a copy of the checkpoint, so training waits while it is written")
            write(chunks, patience, *rank_and_size())
            deque(chunks, maxlen=0)  # DeepSpeed's shards take every worker, even one that has failed
        return True

    def _chunks(self) -> Iterator[tuple[str, Chunk]]:
        chunks = ((part, chunk) for part in PARTS for chunk in self._models.state_shards(part))
        for number, (part, chunk) in enumerate(chunks):
            if chunk:
                yield file_name(part, number, *rank_and_size()), chunk


def _write(folder: Path, chunks: Iterable[tuple[str, Chunk]], patience: float, rank: int, workers: int) -> None:
    disk = DiskPatience(patience, log.warning)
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


def _send(bucket: ShardBucket, chunks: Iterable[tuple[str, Chunk]], patience: float, rank: int, workers: int) -> None:
    """This host's disk holds one file at a time."""
    disk, problem = DiskPatience(patience, log.warning), ""
    files: Files = {}
    with tempfile.TemporaryDirectory(prefix="rollmesh-") as scratch:
        try:
            for name, chunk in chunks:
                path = Path(scratch, bucket.tagged(name))
                files[path.name] = write_chunk(chunk, path, disk)
                bucket.send(path, patience)
        except (OSError, SafetensorError, BucketError) as error:
            log.exception("a checkpoint was not sent")
            problem = f"worker {rank}: {error}"
        with suppress(OSError, BucketError):  # then the driver gives up waiting
            bucket.send(leave_receipt(Path(scratch), rank, workers, files, problem), patience)
