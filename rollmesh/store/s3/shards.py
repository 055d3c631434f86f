"""How workers that do not see the driver's disk send their shards of a checkpoint straight to the run's bucket."""

import logging
import time
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rollmesh.store.s3.client import Bucket, BucketError, Stamp, endpoint

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class ShardBucket:
    """One try at the checkpoint in `folder` of the run at `root`, whose driver holds the `claim`.

    Each file bears the `tag`, so that no worker of an earlier try overwrites one.
    """

    root: str
    claim: str
    folder: str
    server: str = field(default_factory=endpoint)
    tag: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def is_writable(self, rank: int) -> bool:
        """From this process, with its own credentials. It asks no other server than the driver's."""
        probe = f"{self.folder}/.{self.tag}-probe-{rank}"
        try:
            if endpoint() != self.server or not self._bucket.stamp(self.claim):
                return False
            self._bucket.write(probe, b"")
            self._bucket.delete(probe)
        except (BucketError, FileNotFoundError) as error:
            log.warning("this worker cannot write to the bucket, so checkpoints go through the driver: %s", error)
            return False
        return True

    def tagged(self, name: str) -> str:
        return f"{name.removesuffix('.safetensors')}.{self.tag}.safetensors"

    def send(self, path: Path, patience: float) -> None:
        """Move a shard or a receipt there. An outage is waited out for `patience` seconds."""
        name = f".{self.tag}-{path.name}" if path.suffix == ".json" else path.name
        deadline = None
        while True:
            try:
                self._bucket.upload(f"{self.folder}/{name}", path)
                return path.unlink()
            except BucketError:
                deadline = deadline or time.monotonic() + patience
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_RETRY_SECONDS)

    def fetch_receipts(self, into: Path) -> None:
        """Move those that are there into the driver's folder."""
        start = f"{self.folder}/.{self.tag}-"
        for name, stamp in self.files().items():
            if name.startswith(f"{start}receipt-"):
                self._bucket.download(name, stamp, into / name.removeprefix(start))
                self._bucket.delete(name)

    def files(self) -> dict[str, Stamp]:
        return self._bucket.files(self.folder)

    def __getstate__(self) -> dict[str, object]:
        """Without the connection, which holds the driver's credentials."""
        return {name: value for name, value in vars(self).items() if name != "_bucket"}

    @cached_property
    def _bucket(self) -> Bucket:
        return Bucket(self.root)
