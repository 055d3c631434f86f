"""FlexAttention against a dense mask, and the learner's gradients against the stock model's."""

import gc
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_checks.rows import Row, at_most
from benchmarks.shapes import group
from benchmarks.workers import config_for, start_worker
from rollmesh.models.device import dtype_name, pick_device
from rollmesh.models.sparse_attention import flex_error
from rollmesh.models.weights import from_chunk
from rollmesh.types import Sample

Gradient = dict[str, torch.Tensor]
_LIMITS = {"float32": 1e-4, "bfloat16": 0.1}


def flex_rows(folder: str) -> Iterator[Row]:
    config, device = AutoConfig.from_pretrained(folder), pick_device(0)
    on_gpu = device.type == "cuda"
    passes = "forward and backward" if on_gpu else "forward (CPUs have no backward)"
    for dtype, limit in [(torch.float32, 1e-4), (torch.bfloat16, 0.02)][: 1 + on_gpu]:
        for window in (None, 200):
            what = f"FlexAttention {passes}, {dtype_name(dtype)}, window {window}"
            yield at_most(what, limit, partial(flex_error, config, device, dtype, window))


def gradient_rows(folder: str) -> Iterator[Row]:
    draw = random.Random(0)
    samples = [*group(draw, 250, 32, members=3), *group(draw, 40, 16, turns=3, members=2), *group(draw, 5, 1100, 1, 1)]
    expected = _stock_gradient(folder, samples)
    best = "flex" if torch.cuda.is_available() else "blocks"
    cases: dict[str, dict[str, Any]] = {
        **{f"trees by {masking}": {"masking": masking} for masking in dict.fromkeys([best, "blocks", "dense"])},
        "flat rows": {"settings": ["learner.packing=flat"]},
        "recomputed layers": {"settings": ["learner.gradient_checkpointing=true"]},
        "offloaded moments": {"settings": ["learner.offload_optimizer=true"]},
        "offloaded weights": {"settings": ["learner.offload_optimizer=true", "learner.offload_parameters=true"]},
        "after leaving the GPU": {"leaves": True},
    }
    for dtype, limit in _LIMITS.items():
        for name, options in cases.items():
            error = partial(_error, folder, samples, expected, dtype, **options)
            yield at_most(f"Gradient against the stock model's: {name}, {dtype}", limit, error)


def _error(
    folder: str,
    samples: Sequence[Sample],
    expected: Gradient,
    dtype: str,
    settings: Sequence[str] = (),
    masking: str | None = None,
    leaves: bool = False,
) -> float:
    """After two updates that move nothing, Adam's first moment is 0.19 of the gradient."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    worker = start_worker(config_for(folder, f"model.dtype={dtype}", "optim.grad_clip=0", *settings))
    network = worker.models.policy.network
    if masking == "flex" != network.masking:
        raise RuntimeError(f"the learner chose {network.masking}")
    network.masking = masking or network.masking  # type: ignore[assignment]
    samples = [replace(sample, episode=number) for number, sample in enumerate(samples)]
    worker.update(samples, lr=0.0, seed=0)
    if leaves:
        worker.offload(True)
        if (left := torch.cuda.memory_allocated() - before) > 2**27:
            raise RuntimeError(f"{left >> 20} MiB stayed on the GPU")
        worker.offload(False)
    worker.update(samples, lr=0.0, seed=0)
    errors = [
        (value.to(right.device) / 0.19 - right).norm()
        for chunk in worker.state("optimizer")
        for name, value in from_chunk(chunk)
        if (right := expected.get(name.removesuffix("/exp_avg"))) is not None
    ]
    assert len(errors) == len(expected)
    return (torch.stack(errors).norm() / torch.stack([right.norm() for right in expected.values()]).norm()).item()


def _stock_gradient(folder: str, samples: Sequence[Sample]) -> Gradient:
    """Each call alone, in float32."""
    device, tokens = pick_device(0), sum(len(sample.sampled) for sample in samples)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    for one in samples:
        row = torch.tensor([one.context + one.sampled[:-1]], device=device)
        logprobs = model(row, use_cache=False, logits_to_keep=len(one.sampled)).logits[0].log_softmax(-1)
        (-one.advantage * logprobs[range(len(one.sampled)), list(one.sampled)].sum() / tokens).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}
