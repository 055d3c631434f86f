"""Carries weights from the Learner to the Policy through Ray's object store.

Each worker's shard stays on its own node, and is gone with that worker. The WeightStore has only the references.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rollmesh.actors.common import Process, brief
from rollmesh.errors import Lost, RunError
from rollmesh.models.weights import Chunk, joined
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
        self._shards: dict[str, list[Sequence[Any] | None]] = {}
        self._filled = not ray.get_runtime_context().was_current_actor_reconstructed

    def begin(self) -> None:
        self._incoming = []

    def add(self, chunk: Chunk) -> None:
        self._begun().append(ray.put(chunk))  # put again, to own it: an object dies with its owner

    def commit(self, version: int) -> None:
        self._version, self._chunks, self._incoming = version, self._begun(), None
        self._filled = True

    def add_shard(self, ticket: str, rank: int, workers: int, references: Sequence[Any]) -> None:
        self._shards.setdefault(ticket, [None] * workers)[rank] = references

    def commit_shards(self, ticket: str, version: int) -> None:
        shards, self._shards = self._shards.get(ticket, [None]), {}
        if None in shards:
            raise Lost("it has been restarted")
        self._incoming = list(map(list, zip(*shards, strict=True)))
        self.commit(version)

    def note_lost(self, chunk: list[Any]) -> None:
        """A replica could not get it. The driver then holds the episodes until there are weights again."""
        self._filled &= chunk not in self._chunks

    def latest(self) -> tuple[int, list[Any]]:
        """For each chunk a reference, or a list with one for each shard."""
        if not self._filled:
            raise Lost("the WeightStore has lost its weights, and has no new ones yet")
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
        with _reported():
            _get(self.store.begin.remote())
            for chunk in chunks:
                _get(self.store.add.remote(chunk))
                del chunk  # or it would stay while the next is made
            _get(self.store.commit.remote(version))

    def put(self, chunk: Chunk) -> object:
        with _reported():
            return ray.put(chunk)

    def add_shard(self, ticket: str, rank: int, workers: int, references: Sequence[object]) -> None:
        with _reported():
            _get(self.store.add_shard.remote(ticket, rank, workers, references))

    def commit_shards(self, ticket: str, version: int) -> None:
        with _reported():
            _get(self.store.commit_shards.remote(ticket, version))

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
        return version, map(self._fetch, references)

    def _fetch(self, chunk: Any) -> Chunk:
        try:
            return joined(_get(chunk)) if isinstance(chunk, list) else _get(chunk)
        except RayError as error:
            self.store.note_lost.remote(chunk if isinstance(chunk, list) else [])
            raise Lost(f"the weights are gone: {brief(error)}") from error


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        restarted = isinstance(error, RayTaskError) and isinstance(error.cause, Lost)
        raise (Lost if restarted else RunError)(f"the WeightStore failed: {brief(error)}") from error


def _get(reference: Any) -> Any:
    return ray.get(reference, timeout=_CHUNK_SECONDS)
