"""Making engines, and running requests through one."""

import pytest

from rollmesh.config import load_config
from rollmesh.engines import create_engine, vllm_build
from rollmesh.models.info import inspect_model
from rollmesh.types import Request
from tests.support.models import reference_logprobs

needs_vllm = pytest.mark.skipif(vllm_build() != "cpu", reason="needs a CPU build of vLLM: make install, on Linux")


def make_engine(folder, *overrides):
    config = load_config([], [f"model.path={folder}", "engine.cache_gib=0.05", *overrides])
    return create_engine(config.engine, inspect_model(config.model), gpu=False)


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
