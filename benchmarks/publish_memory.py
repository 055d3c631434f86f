"""Measures the memory that publishing weights takes beyond the two versions that the WeightStore holds.

Run it from the checkout's root, as `python -m benchmarks.publish_memory`. Tensors are made as they are needed, as when
they leave a GPU. It exits with 1 if the extra memory grows with the model.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil
import ray
import torch
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from rollmesh.actors.weight_store import StoredWeights, WeightStore
from rollmesh.cluster.connect import connected
from rollmesh.models.weights import CHUNK_BYTES, from_chunk, to_chunks

TENSOR_BYTES = CHUNK_BYTES // 8


def peaks(chunks: int) -> list[float]:
    """In chunks: of the object store beyond two versions, of this process, and of the WeightStore's."""
    store = WeightStore.remote()
    weights, state = StoredWeights(store), get_state_from_address(ray.get_runtime_context().gcs_address)
    processes = [psutil.Process(), psutil.Process(ray.get(store.__ray_call__.remote(lambda _: os.getpid())))]

    def used() -> list[int]:
        private = [memory.rss - memory.shared for memory in (one.memory_info() for one in processes)]
        return [get_memory_info_reply(state).store_stats.object_store_bytes_used, *private]

    def tensors() -> Iterator[tuple[str, Any]]:
        return ((str(number), torch.ones(TENSOR_BYTES // 4)) for number in range(8 * chunks))

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(used())

    done, readings = threading.Event(), [used()]
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    for version in (1, 2, 3):
        weights.publish(version, to_chunks(tensors()))
        assert sum(value[-1] for chunk in weights.latest()[1] for _, value in from_chunk(chunk)) == 8 * chunks
    done.set()
    watcher.join()
    ray.kill(store)
    stored, *private = ((max(column) - column[0]) / CHUNK_BYTES for column in zip(*readings, strict=True))
    return [stored - 2 * chunks, *private]


def main() -> None:
    found = []
    with connected(None):
        for chunks in (2, 6):
            found.append(peaks(chunks))
            stored, own, store = found[-1]
            print(
                f"a model of {chunks} chunks: the object store holds two versions and {stored:.2f} chunks; "
                f"publishing and reading take {own:.2f}, and the WeightStore {store:.2f}",
                flush=True,
            )
            time.sleep(1)  # until the killed store's objects are gone
    sys.exit(sum(found[1]) > sum(found[0]) + 2)  # Ray may free a chunk late; a third version would add four


if __name__ == "__main__":
    main()
