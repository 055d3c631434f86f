"""Weights change in the middle of replies, and each token is a draw from the version that it names."""

import asyncio
import threading
from dataclasses import replace

import pytest
import torch

from rollmesh.algorithms import to_samples
from rollmesh.engines.runner import EngineRunner
from rollmesh.errors import Disagreement
from rollmesh.models.weights import to_chunks
from rollmesh.types import Call, Episode, Group, Request, Stop
from tests.support.engines import make_engine, needs_vllm
from tests.support.learning import make_worker
from tests.support.local import LocalWeights
from tests.support.models import load_model, make_model, reference_logprobs
from tests.support.remote import Child
from tests.support.vision import IMAGE, load_eager, make_vision_model, picture

LONG = Request(tuple(range(10, 60)), 24, 0.9, 0)
GRAMMAR = 'start: "go " /[a-z]{9}/ " and " /[0-9]{9}/'


def moved(folder, version, settings):
    """A learner's published weights, and the stock model that has them."""
    worker = make_worker(folder, *(setting for setting in settings if setting.startswith("model.")))
    torch.manual_seed(version)
    for parameter in worker.models.policy.network.body().values():
        parameter.data += 0.03 * torch.randn_like(parameter)
    model = load_eager(folder) if worker.models.policy.network.vision else load_model(folder)
    body = worker.models.policy.network.body()
    for name, value in body.items():
        if ".lora_A." in name:
            change = 2 * body[name.replace("lora_A", "lora_B")] @ value
            model.get_parameter(name.replace("lora_A.default.", "")).data += change.detach()
        elif ".lora_B." not in name:
            model.get_parameter(name).data.copy_(value)
    return list(worker.weights()), model


class Stepped:
    """Lets an engine take only the steps that it is allowed."""

    def __init__(self, engine):
        self.allowed, self.arrived, self._step = threading.Semaphore(0), threading.Semaphore(0), engine.step
        engine.step = self.step

    def step(self):
        self.arrived.release()
        assert self.allowed.acquire(timeout=60)
        return self._step()

    async def run(self, steps):
        for _ in range(steps):
            self.allowed.release()
            assert await asyncio.to_thread(self.arrived.acquire, timeout=60)


async def interrupted(folder, settings, requests, second=None):
    """The completions of requests that meet versions 1 and 2 on their way, and the three models."""
    chunks, models = zip(*(moved(folder, version, settings) for version in range(3)), strict=True)
    engine, weights = make_engine(folder, *settings), LocalWeights()
    stepped, runner = Stepped(engine), EngineRunner(lambda: engine, weights)
    weights.publish(0, chunks[0])
    long = asyncio.gather(*(runner.sample(replace(one, min_version=0)) for one in requests), return_exceptions=True)
    await asyncio.to_thread(stepped.arrived.acquire, timeout=60)
    for version in 1, 2:
        await stepped.run(4)
        weights.publish(version, second if second and version == 2 else chunks[version])
        short = asyncio.ensure_future(runner.sample(Request((5, 6), 1, 1.0, 0, min_version=version)))
        await asyncio.sleep(0.01)
        if not (second and version == 2):
            await stepped.run(3)
            assert (await asyncio.wait_for(short, 60)).version == version and not long.done()
    stepped.allowed.release(1000)
    completions, *_ = await asyncio.gather(long, short, return_exceptions=True)
    runner.stop()
    return completions, models


@torch.no_grad()
def check(folder, settings, requests):
    completions, models = asyncio.run(interrupted(folder, settings, requests))
    for request, completion in zip(requests, completions, strict=True):
        ids, forced = completion.ids, completion.forced
        call = Call(None, 0, (), ids, (), completion.version, 1.0, updates=completion.updates)
        assert list(dict.fromkeys(call.versions)) == [0, 1, 2]
        for number, (version, logprob) in enumerate(zip(call.versions, completion.logprobs, strict=True)):
            reply = (*(forced.ids[: forced.places[number]] if forced else ids[:number]), ids[number])
            found = [reference_logprobs(one, request.prompt, reply, 0.9, request.images)[-1].item() for one in models]
            assert logprob == pytest.approx(found[version], abs=2e-4) and max(found) - min(found) > 1e-3


ENGINES = ["transformers", pytest.param("vllm", marks=[needs_vllm, pytest.mark.slow, pytest.mark.extended])]


def check_on(engine, folder, settings, requests):
    settings = [f"engine.name={engine}", *settings]
    if engine == "transformers":
        return check(folder, settings, requests)
    with Child() as child:
        child.submit(check, folder, settings, requests).result()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rank", [0, 4])
def test_each_token_is_from_its_own_version(tiny, engine, rank):
    requests = [LONG, replace(LONG, seed=1, stop=("never",)), replace(LONG, max_tokens=40, grammar=GRAMMAR)]
    check_on(engine, tiny, [f"model.lora_rank={rank}"], requests)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("engine", ENGINES)
def test_pictures_are_read_again(tmp_path, engine):
    requests = [replace(LONG, prompt=(5, IMAGE, 7), seed=seed, images=(picture(seed),)) for seed in range(2)]
    check_on(engine, make_vision_model(tmp_path, "qwen3_vl"), ["model.freeze_vision=false"], requests)


@pytest.mark.slow
def test_recurrent_states_are_made_again(tmp_path):
    check_on("transformers", make_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"]), [], [LONG])


async def test_no_reply_goes_on_after_half_a_load(tiny):
    half = list(to_chunks(list(load_model(tiny).named_parameters())[:-1]))
    (result,), _ = await interrupted(tiny, ["engine.name=transformers"], [LONG], second=half)
    assert isinstance(result, Disagreement)


@pytest.mark.parametrize(("learner", "stale"), [(4, (True, False, False)), (5, True)])
def test_only_the_tokens_of_older_weights_are_stale(learner, stale):
    call = Call(None, 0, (1,), (2, 3, 4), (0.0,) * 3, 3, 1.0, updates=((1, 4),))
    (sample,) = to_samples([Group(None, (Episode(None, (call,), (), Stop.DONE),))], [True], learner)
    assert sample.stale == stale
