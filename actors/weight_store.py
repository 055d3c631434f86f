"""Carries weights from the Learner to the Policy through Ray's object store."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rollmesh.actors.common import Process, brief
from rollmesh.errors import Lost, RunError
from rollmesh.models.weights import Chunk
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.types import BASE_VERSION

_CHUNK_SECONDS = 600


@ray.remote
class WeightStore:
    """Holds the newest complete version, and the one that is being written. Restarted, it has neither."""

    def __init__(self) -> None:
        self._version = BASE_VERSION
        self._chunks: list[Any] = []
        self._incoming: list[Any] | None = None
        self._filled = not ray.get_runtime_context().was_current_actor_reconstructed

    def begin(self) -> None:
        self._incoming = []

    def add(self, chunk: Chunk) -> None:
        self._begun().append(ray.put(chunk))  # put again, to own it: an object dies with its owner

    def commit(self, version: int) -> None:
        self._version, self._chunks, self._incoming = version, self._begun(), None
        self._filled = True

    def latest(self) -> tuple[int, list[Any]]:
        if not self._filled:
            raise Lost("the WeightStore has been restarted, and has no weights yet")
        return self._version, self._chunks

    def is_filled(self) -> bool:
        return self._filled

    def process(self) -> Process:
        return Process.current()

    def _begun(self) -> list[Any]:
        if self._incoming is None:
            raise Lost("it has been restarted")
        return self._incoming


class StoredWeights:
    """Both ends of a WeightStore. Each holds one chunk at a time."""

    def __init__(self, store: Any) -> None:
        self.store = store

    def publish(self, version: int, chunks: Iterable[Chunk]) -> None:
        try:
            _get(self.store.begin.remote())
            for chunk in chunks:
                _get(self.store.add.remote(chunk))
                del chunk  # or it would stay while the next is made
            _get(self.store.commit.remote(version))
        except RayError as error:
            restarted = isinstance(error, RayTaskError) and isinstance(error.cause, Lost)
            raise (Lost if restarted else RunError)(f"the WeightStore failed: {brief(error)}") from error

    def publish_checkpoint(self, checkpoint: Checkpoint) -> str:
        """Returns a key for its weights, by content: a resumed run may save others under the same path."""
        digest = hashlib.sha256()

        def chunks() -> Iterator[Chunk]:
            for chunk in checkpoint.chunks("model"):
                for name in sorted(chunk):
                    digest.update(name.encode())
                    digest.update(chunk[name].data)
                yield chunk

        self.publish(checkpoint.step, chunks())
        return f"checkpoint {checkpoint.step} {digest.hexdigest()}"

    def latest(self) -> tuple[int, Iterable[Chunk]]:
        version, references = _get(self.store.latest.remote())
        return version, map(_get, references)


def _get(reference: Any) -> Any:
    return ray.get(reference, timeout=_CHUNK_SECONDS)
