import asyncio
from dataclasses import replace

import pytest

from rollmesh.engines.runner import EngineRunner
from rollmesh.errors import Disagreement, RunError
from rollmesh.models.weights import to_chunks
from rollmesh.types import Completion, Request
from tests.support.engines import largest_gap, make_engine
from tests.support.local import LocalWeights
from tests.support.models import load_model


class Noting:
    """A user's own engine, with only the methods that every engine must have."""

    def __init__(self):
        self.events, self._keys = [], []

    def describe(self):
        return "noting"

    def add(self, key, request):
        self._keys.append(key)

    def step(self):
        return {self._keys.pop(): Completion((1,), (0.0,))}

    def load(self, chunks):
        list(chunks)
        self.events.append("load")

    def sleep(self):
        self.events.append("sleep")

    def wake(self):
        self.events.append("wake")


@pytest.fixture
async def served(tiny):
    weights, engine = LocalWeights(), make_engine(tiny, "engine.name=transformers", "model.stop_tokens=[]")
    runner = EngineRunner(lambda: engine, weights)
    await runner.ready()
    yield runner, weights
    runner.stop()


async def test_a_call_on_an_engine_that_cannot_pause_keeps_its_version_and_the_next_gets_the_new_one(tiny):
    weights = LocalWeights()
    engine = make_engine(tiny, "engine={name: transformers, deterministic: true}", "model.stop_tokens=[]")
    runner = EngineRunner(lambda: engine, weights)
    old, new = load_model(tiny), load_model(tiny)
    new.model.norm.weight.data *= 2
    weights.publish(3, to_chunks(new.named_parameters()))
    requests = [Request((5, 6, 7), 30, 1.0, 0), Request((5, 6, 7), 3, 1.0, 0, min_version=2)]
    first, second = await asyncio.gather(*map(runner.sample, requests))
    runner.stop()
    assert (first.version, first.updates, second.version) == (-1, (), 3)
    assert max(largest_gap(old, requests[:1], [first]), largest_gap(new, requests[1:], [second])) < 1e-4


async def test_a_version_that_was_never_published_is_refused(served):
    with pytest.raises(Disagreement, match="version 1 of the weights was never published"):
        await served[0].sample(Request((5,), 1, 1.0, 0, min_version=1))


async def test_after_half_a_load_nothing_is_served_until_a_whole_one(served, tiny):
    runner, weights = served
    weights.publish(0, to_chunks(list(load_model(tiny).named_parameters())[:-1]))
    for version in (0, -1):
        with pytest.raises(Disagreement, match=r"lack model\.norm\.weight"):
            await runner.sample(Request((5,), 1, 1.0, 0, min_version=version))
    weights.publish(1, to_chunks(load_model(tiny).named_parameters()))
    assert (await runner.sample(Request((5,), 1, 1.0, 0, min_version=0))).version == 1


async def test_an_engine_that_cannot_start_says_why():
    runner = EngineRunner(lambda: 1 / 0, LocalWeights())
    with pytest.raises(RunError, match="the engine did not start: ZeroDivisionError"):
        await runner.ready()
    runner.stop()


async def test_an_engine_that_can_only_sleep_and_wake_keeps_its_weights():
    engine, weights = Noting(), LocalWeights()
    weights.publish(0, [])
    runner = EngineRunner(lambda: engine, weights)
    for _ in range(2):
        assert (await runner.sample(Request((5,), 1, 1.0, 0, min_version=0))).version == 0
        await asyncio.gather(runner.sleep(), runner.sleep())
    runner.close()
    assert engine.events == ["load", "sleep", "wake", "sleep"]


async def test_an_engine_without_weights_outlives_a_wake_that_was_refused(served, tiny):
    runner, weights = served
    model, request = load_model(tiny), Request((5, 6), 2, 1.0, 0)
    await runner.sleep()
    with pytest.raises(Disagreement, match="never published"):
        await runner.sample(replace(request, min_version=0))
    weights.publish(0, to_chunks(list(model.named_parameters())[:-1]))
    with pytest.raises(Disagreement, match=r"lack model\.norm\.weight"):
        await runner.sample(request)
    weights.publish(1, to_chunks(model.named_parameters()))
    assert largest_gap(model, [request], [await runner.sample(request)]) < 1e-4
