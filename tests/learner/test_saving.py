"""Workers publish and save their own shards, which together are what gathering them gives."""

import json
import threading
from unittest.mock import patch

import pytest

from rollmesh.errors import RunError
from rollmesh.learner.backend import rank_and_size
from rollmesh.models.tower import tower_names
from rollmesh.models.weights import copied, joined
from rollmesh.store.checkpoints import PARTS, Checkpoint, Checkpoints
from rollmesh.store.receipts import take_receipts
from tests.learner.test_sharding import FSDP, ZERO2, ZERO3
from tests.support.learning import distance, make_batch, make_worker, tensors
from tests.support.models import load_model
from tests.support.vision import make_vision_model

pytestmark = pytest.mark.slow

PPO = ["algorithm.name=ppo", "learner.max_logprob_gap={float32: 9, bfloat16: 9}"]


def whole_state(worker):
    return tensors(chunk for part in PARTS for chunk in worker.state(part))


def finish(worker):
    worker.writer._thread.submit(print).result()


def save_and_go_on(model, batch, settings, folder, free=2**40):
    worker = make_worker(model, *PPO, *settings)
    worker.update(batch, lr=1e-3, seed=0)
    state, updated = whole_state(worker), threading.Event()
    worker.writer._thread.submit(updated.wait, 60)
    with (
        patch("rollmesh.models.weights.CHUNK_BYTES", 50_000),
        patch("rollmesh.learner.saving.free_memory", lambda: free),
    ):
        assert worker.writer.start(folder, patience=0)
    worker.update(batch, lr=1e-3, seed=0)
    updated.set()
    finish(worker)
    return state


def load(model, settings, checkpoint):
    worker = make_worker(model, *PPO, *settings)
    assert not worker.sees(checkpoint, b"another checkpoint's manifest")
    assert worker.sees(checkpoint, (checkpoint.path / "checkpoint.json").read_bytes())
    for name in checkpoint.chunk_names(PARTS):
        worker.load(checkpoint, name)
    return whole_state(worker)


@pytest.mark.parametrize(
    ("saves", "free", "loads"),
    [
        (FSDP, 2**40, FSDP),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [(FSDP, 0, ZERO2), (ZERO3, 2**40, FSDP), (ZERO2, 0, ZERO3)]
        ),
    ],
)
async def test_what_two_workers_save_opens_with_any_backend_and_number(on_both, tiny, tmp_path, saves, free, loads):
    checkpoints, batch = Checkpoints(tmp_path), make_batch(load_model(tiny))
    with checkpoints.begun(1) as folder:
        state, _ = on_both(save_and_go_on, tiny, batch, [saves], folder, free)
        files = take_receipts(folder)
        await checkpoints.commit(folder, 1, str(tiny), files, None, "")
    checkpoint = Checkpoint.open(checkpoints.path(1))
    assert len(files) > 10 and json.loads((checkpoint.path / "checkpoint.json").read_text())["format"] == 2
    for found in [load(tiny, [], checkpoint), *on_both(load, tiny, [loads], checkpoint)]:
        assert distance(found, state) == 0


def start_where_one_cannot(model, folder, how):
    worker, troubled = make_worker(model), rank_and_size()[0] == 1
    if how == "see":
        return worker.writer.start(folder / "elsewhere" if troubled else folder, patience=0)
    with patch("rollmesh.store.checkpoints.sync", side_effect=OSError("Input/output error") if troubled else None):
        worker.writer.start(folder, patience=0)
        finish(worker)


def test_one_worker_that_cannot_see_the_folder_or_write_to_it_is_noticed(on_both, tiny, tmp_path):
    assert on_both(start_where_one_cannot, tiny, tmp_path, "see") == [False, False]
    assert not list(tmp_path.iterdir())
    on_both(start_where_one_cannot, tiny, tmp_path, "write")
    with pytest.raises(RunError, match="Input/output error"):
        take_receipts(tmp_path)


class Shards:
    def __init__(self):
        self.put_so_far = []

    def put(self, chunk):
        self.put_so_far.append(copied(chunk))
        return self.put_so_far[-1]

    def add_shard(self, ticket, rank, workers, references):
        self.references = references


def publish_twice(model, settings):
    worker, sink = make_worker(model, "model={freeze_vision: true, dtype: bfloat16}", *settings), Shards()
    with patch("rollmesh.models.weights.CHUNK_BYTES", 20_000):
        worker.publish_shard(sink, "first", 0)
        sink.put_so_far.clear()
        worker.publish_shard(sink, "second", 1)
    tower = set(tower_names(worker.models.policy.network.model))
    assert tower and not tower & {name for chunk in sink.put_so_far for name in chunk}
    return sink.references, tensors(worker.weights())


@pytest.mark.parametrize("backend", [FSDP, pytest.param(ZERO3, marks=pytest.mark.extended)])
def test_published_shards_are_halves_in_the_samplers_dtype_and_a_frozen_tower_is_put_once(on_both, tmp_path, backend):
    (first, expected), (second, _) = on_both(publish_twice, make_vision_model(tmp_path, "idefics3"), [backend])
    found = tensors(map(joined, zip(first, second, strict=True)))
    assert found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in expected)
    size = sum(array.nbytes for chunk in first for array in chunk.values())
    assert size == pytest.approx(sum(one.numel() for one in expected.values()), rel=0.02)  # half, at two bytes each
