import asyncio

import pytest

from rollmesh.engines.runner import EngineRunner
from rollmesh.errors import Disagreement, RunError
from rollmesh.models.weights import to_chunks
from rollmesh.types import Request
from tests.support.engines import largest_gap, make_engine
from tests.support.local import LocalWeights
from tests.support.models import load_model


@pytest.fixture
async def served(tiny):
    weights, engine = LocalWeights(), make_engine(tiny, "engine.name=transformers", "model.stop_tokens=[]")
    runner = EngineRunner(lambda: engine, weights)
    await runner.ready()
    yield runner, weights
    runner.stop()


async def test_a_call_in_flight_keeps_its_version_and_the_next_gets_the_new_one(served, tiny):
    runner, weights = served
    old, new = load_model(tiny), load_model(tiny)
    new.model.norm.weight.data *= 2
    weights.publish(3, to_chunks(new.named_parameters()))
    requests = [Request((5, 6, 7), 30, 1.0, 0), Request((5, 6, 7), 3, 1.0, 0, min_version=2)]
    first, second = await asyncio.gather(*map(runner.sample, requests))
    assert (first.version, second.version) == (-1, 3)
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
