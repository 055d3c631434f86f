"""Making engines, and running requests through one."""

import os

import pytest
import torch

from rollmesh.config import load_config
from rollmesh.engines import create_engine, vllm_build
from rollmesh.models.info import inspect_model
from rollmesh.types import Request
from tests.support.models import reference_logprobs

VLLM_ON_GPU = vllm_build() == "cuda" and torch.cuda.is_available()
"""vLLM runs on the device that it was built for. The reference that it is compared with stays on the CPU."""

VLLM_SETTINGS = ["model.dtype=float32", "engine.gpu_memory_utilization=0.1"] if VLLM_ON_GPU else []
"""On a GPU, the tolerances of the tests need float32, and several engines must fit side by side."""

needs_vllm = pytest.mark.skipif(
    vllm_build() != "cpu" and not VLLM_ON_GPU, reason="needs a vLLM that runs here: make install, on Linux"
)
needs_cpu_vllm = pytest.mark.skipif(vllm_build() != "cpu", reason="is about the CPU build of vLLM")
needs_two_devices = pytest.mark.skipif(VLLM_ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")

if VLLM_ON_GPU:
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # else attention rounds float32 to TF32


def make_engine(folder, *overrides):
    on_gpu = VLLM_ON_GPU and "engine.name=vllm" in overrides
    settings = [f"model.path={folder}", "engine.cache_gib=0.05", *(VLLM_SETTINGS if on_gpu else ()), *overrides]
    config = load_config([], settings)
    return create_engine(config.engine, inspect_model(config.model), gpu=on_gpu)


def complete(engine, requests):
    for index, request in enumerate(requests):
        engine.add(str(index), request)
    finished = {}
    while len(finished) < len(requests):
        finished |= engine.step()
    return [finished[str(index)] for index in range(len(requests))]


def answers_by_company(folder, *overrides):
    """The distinct results of sending requests that share prefixes together, in reverse and singly."""
    engine = make_engine(folder, *overrides)
    requests = [Request(tuple(range(10, 50 + 13 * seed)), 6, 1.0, seed) for seed in range(8)]
    together, backwards = complete(engine, requests), complete(engine, requests[::-1])[::-1]
    return {tuple(together), tuple(backwards), tuple(complete(engine, [request])[0] for request in requests)}


def largest_gap(model, requests, completions):
    return max(
        abs(found - expected)
        for request, completion in zip(requests, completions, strict=True)
        for found, expected in zip(
            completion.logprobs,
            reference_logprobs(model, request.prompt, completion.ids, request.temperature, request.images).tolist(),
            strict=True,
        )
    )
