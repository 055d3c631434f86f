"""An engine that takes turns at a GPU sleeps without its weights, and samples the right ones after each sleep."""

import asyncio
import math
from dataclasses import replace

import pytest
import torch

from rollmesh.config import load_config
from rollmesh.engines import create_engine
from rollmesh.engines.runner import EngineRunner
from rollmesh.engines.spilled_tensors import SpilledTensors
from rollmesh.models.info import inspect_model
from rollmesh.models.lora import load_policy
from rollmesh.models.weights import to_chunks
from rollmesh.types import BASE_VERSION, Request
from tests.support.engines import complete, make_engine, needs_cpu_vllm
from tests.support.families import make_family
from tests.support.local import CPU, LocalWeights
from tests.support.models import reference_logprobs
from tests.support.remote import Child
from tests.support.sleeping import sleep_as_on_cuda
from tests.support.vision import IMAGE, picture

TEXT = Request(tuple(range(10, 60)), 3, 1.0, 0)
PICTURE = Request((5, IMAGE, 6), 1, 1.0, 0, images=(picture(0),))
LORA, NF4 = "model.lora_rank=4", "model={lora_rank: 4, quantization: nf4}"
EXTENDED = pytest.mark.extended


async def take_turns(folder, *settings):
    """Sleeps, and then samples, four times. Returns the gaps to Transformers' own log-probs."""
    config = load_config([], [f"model.path={folder}", "engine.cache_gib=0.05", *settings])
    info, weights, gaps = replace(inspect_model(config.model), trained=True), LocalWeights(), []
    model = load_policy(folder, torch.float32, info.adapter, CPU)
    model.set_attn_implementation("eager")
    runner = EngineRunner(lambda: create_engine(config.engine, info, gpu=False, shared_gpu=True), weights)
    await runner.ready()
    noise = torch.Generator().manual_seed(0)
    for version in (BASE_VERSION, 0, 0, 1):
        await runner.sleep()
        is_new = version > weights.version
        if is_new:
            trained = [(name, value) for name, value in model.named_parameters() if value.requires_grad]
            for _, value in trained:
                value.data += 0.02 * torch.randn(value.shape, generator=noise)
            weights.publish(version, to_chunks(trained))
        for request in (TEXT, PICTURE) if info.image_token else (TEXT,):
            reply = await runner.sample(replace(request, min_version=version) if is_new else request)
            assert reply.version == version
            expected = reference_logprobs(model, request.prompt, reply.ids, 1.0, request.images)
            gaps.append((torch.tensor(reply.logprobs) - expected).abs().max().nan_to_num(math.inf).item())
    runner.close()
    return gaps


def take_turns_on_vllm(folder, *settings):
    allocator = sleep_as_on_cuda()
    return asyncio.run(take_turns(folder, "engine.name=vllm", *settings)), allocator.events


@pytest.fixture(scope="module")
def child():
    with Child() as process:
        yield process


@pytest.mark.slow
@EXTENDED
@needs_cpu_vllm
@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("Qwen3-VL", LORA),  # its tower has tensors that are neither parameters nor buffers
        ("Qwen3", "engine.deterministic=true"),
        ("Llama 3", NF4),
        ("Qwen3-MoE", LORA),
        ("Mixtral", NF4),
        ("Qwen2.5-VL", LORA),
        ("Qwen3-VL", "model.lora_rank=0"),
        ("Gemma 2", LORA),
        ("Gemma 4", "model.lora_rank=0"),
    ],
)
def test_vllm_comes_back_from_poisoned_memory(child, tmp_path, family, setting):
    gaps, events = child.submit(take_turns_on_vllm, make_family(tmp_path, family), setting).result()
    assert max(gaps) < 3e-4
    assert events == 4 * ["discard", "wake weights", "wake all"]


def sleep_with_weights_that_cannot_be_reloaded(folder):
    allocator = sleep_as_on_cuda()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollmesh.engines.vllm_weights.why_fixed", lambda _: "packed")
        config = load_config([], [f"model.path={folder}", "engine={name: vllm, cache_gib: 0.05}"])
        engine = create_engine(config.engine, inspect_model(config.model), gpu=False, shared_gpu=True)
        before = complete(engine, [TEXT])
        assert not engine.discard()
    engine.sleep()
    engine.wake()
    assert complete(engine, [TEXT]) == before
    engine.close()
    return allocator.events


@pytest.mark.slow
@EXTENDED
@needs_cpu_vllm
def test_vllm_keeps_weights_that_it_could_not_load_again(child, tiny):
    assert child.submit(sleep_with_weights_that_cannot_be_reloaded, tiny).result() == ["copy to the host", "wake all"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "setting"),
    [("Qwen3", "engine.deterministic=true"), ("Qwen2.5-VL", LORA), ("Qwen3-MoE", LORA), ("Llama 3", NF4)],
)
async def test_transformers_comes_back(tmp_path, family, setting):
    assert max(await take_turns(make_family(tmp_path, family), "engine.name=transformers", setting)) < 3e-4


def test_transformers_sleeps_with_one_number_for_each_parameter(tiny):
    engine = make_engine(tiny, "engine.name=transformers")
    assert engine.discard()
    assert {parameter.untyped_storage().nbytes() for parameter in engine._model.parameters()} == {4}


def test_spilled_tensors_come_back_in_any_order():
    tensors = {"a": torch.arange(6.0).view(2, 3).T, "b": torch.arange(5.0).bfloat16()}
    spilled = SpilledTensors(tensors.items())
    assert "a" in spilled and "c" not in spilled
    for name in "bab":
        torch.testing.assert_close(spilled[name], tensors[name], atol=0, rtol=0)
