"""Tokens a second and the share of peak FLOPs of whole updates, with trees and with flat rows."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu_checks.rows import Row, attempt
from benchmarks.shapes import group
from benchmarks.workers import config_for, start_worker
from rollmesh.learner.worker import LearnerWorker
from rollmesh.types import Sample

# Dense bfloat16, from NVIDIA's data sheets. The first name that a card's own holds counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10G": 70,
    "4090": 165,
}


def speed_rows(folder: str, tokens: int) -> Iterator[Row]:
    """Each group is a tree of so many tokens."""
    worker = start_worker(config_for(folder, f"learner.token_budget={tokens}"))
    peak, source = _peak(worker)
    yield Row("Peak FLOPs", f"{peak / 1e12:.3g} TFLOP/s, {source}")
    shapes = {"a long prompt": (tokens // 2, tokens // 16), "long replies": (tokens // 32, tokens * 31 // 256)}
    for name, (prompt, reply) in shapes.items():
        draw = random.Random(0)
        samples = [replace(one, group=number) for number in range(4) for one in group(draw, prompt, reply)]
        what = f"Update on 4 groups of 8 with {name} ({prompt} + {reply} tokens)"
        yield attempt(what, partial(_row, what, worker, samples, peak))


def _row(what: str, worker: LearnerWorker, samples: Sequence[Sample], peak: float) -> Row:
    """The median of three turns each, after one that compiles."""
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(4):
        for branching, times in seconds.items():
            worker.models.branching = branching
            began = time.monotonic()
            worker.update(samples, lr=0.0, seed=0)
            torch.get_device_module(worker.device).synchronize()
            times.append(time.monotonic() - began)
    parts = []
    for branching, (_, *times) in seconds.items():
        worker.models.branching, middle = branching, statistics.median(times)
        rate = sum(len(sample.inputs) for sample in samples) / middle
        parts.append(
            f"{'tree' if branching else 'flat'} {middle:.2f} s ({min(times):.2f} to {max(times):.2f}), "
            f"{rate:,.0f} tokens/s, {_flops(worker, samples) / middle / peak:.0%} of peak"
        )
    return Row(what, "; ".join(parts))


def _flops(worker: LearnerWorker, samples: Sequence[Sample]) -> float:
    """Of the nodes that are computed, forward and backward. What is computed twice counts once."""
    model = worker.models.policy.network.model
    config = model.config
    head = config.vocab_size * config.hidden_size
    blocks = sum(parameter.numel() for parameter in model.get_decoder().layers.parameters())
    total = 0
    for one in worker.plan(samples):
        attention = (
            2 * config.num_hidden_layers * config.hidden_size * int((one.tree.depths[one.tree.cached :] + 1).sum())
        )
        total += 6 * (blocks * len(one.tree) + head * len(one.slot_nodes) + attention)
    return total


def _peak(worker: LearnerWorker) -> tuple[float, str]:
    on_gpu = worker.device.type == "cuda"
    for name, tflops in _PEAK_TFLOPS.items():
        if on_gpu and name in torch.cuda.get_device_name():
            return tflops * 1e12, f"by the {name}'s data sheet"
    size, times = 8192 if on_gpu else 1024, []
    matrix = torch.randn(size, size, device=worker.device, dtype=worker.models.dtype)
    for _ in range(5):
        began = time.monotonic()
        (matrix @ matrix)[0, 0].item()
        times.append(time.monotonic() - began)
    return 2 * size**3 / min(times), "by one large product"
