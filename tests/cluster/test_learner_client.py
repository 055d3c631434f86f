import asyncio
import subprocess
import sys

import cloudpickle
import pytest

from rollmesh.cluster.learner_client import LearnerClient
from rollmesh.config import load_config
from rollmesh.learner.settings import LearnerSettings
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.info import inspect_model
from tests.support.learning import distance, make_batch, make_worker, tensors
from tests.support.local import CPU, LocalWeights
from tests.support.models import load_model

SETTINGS = "algorithm.name=ppo", "kl.coef=0.1"


class Pickling:
    """A transport that sends its work as Ray would, and notes each call."""

    def __init__(self, folder):
        config = load_config([], [f"model.path={folder}", *SETTINGS])
        self.worker = LearnerWorker(inspect_model(config.model), LearnerSettings.of(config), CPU)
        self.events = []

    async def call(self, label, work):
        self.events.append(label)
        return cloudpickle.loads(cloudpickle.dumps(work))(self.worker)

    async def sleep_sampler(self):
        self.events.append("sleep")

    def __reduce__(self):
        raise AssertionError("the work refers to the client")


class SharedWeights(LocalWeights):
    """As with a handle to an actor, a copy leads to the same weights."""

    def __reduce__(self):
        return "WEIGHTS"


WEIGHTS = SharedWeights()


@pytest.mark.slow
async def test_a_worker_with_a_slice_of_the_config_does_through_the_client_what_one_does_directly(tiny):
    client, direct, batch = LearnerClient(WEIGHTS), make_worker(tiny, *SETTINGS), make_batch(load_model(tiny))
    client.connect(Pickling(tiny))
    start = [chunk async for chunk in client.state("model")]
    start = [{name: array.copy() for name, array in chunk.items()} for chunk in start]
    assert await client.read(batch) == direct.forward(batch)
    assert await client.update(batch, 1e-3, 0) == pytest.approx(direct.update(batch, 1e-3, 0))
    await client.publish(1)
    assert WEIGHTS.version == 1
    assert distance(tensors(WEIGHTS.chunks), tensors(direct.weights())) < 1e-6
    assert distance(tensors(WEIGHTS.chunks), tensors(start)) > 1e-4
    for chunk in start:
        await client.restore(chunk)
    assert distance(tensors([chunk async for chunk in client.state("model")]), tensors(start)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("takes_turns", "expected"),
    [(True, ["publish", "offload", "sleep", "offload", "publish", "publish"]), (False, ["publish"] * 3)],
)
async def test_the_gpus_change_hands_only_when_the_other_side_needs_them(tiny, takes_turns, expected):
    transport = Pickling(tiny)
    client = LearnerClient(WEIGHTS, transport.sleep_sampler if takes_turns else None)
    client.connect(transport)
    await client.publish(0)
    await client.release_gpus()
    await client.release_gpus()
    await client.publish(1)
    await client.publish(2)
    assert transport.events == expected


def test_the_client_imports_neither_torch_nor_ray():
    code = "import sys, rollmesh.cluster.learner_client; print(sorted({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


async def test_no_sampler_wakes_until_the_gpus_are_free():
    events = []

    class Slow:
        async def call(self, label, work):
            await asyncio.sleep(0)
            events.append(label)

    async def sample():
        await client.release_gpus()
        events.append("sample")

    client = LearnerClient(None, sleep_sampler=lambda: None)
    client.connect(Slow())
    await asyncio.gather(sample(), sample())
    assert events == ["offload", "sample", "sample"]
