"""Holds the tensors that `rollmesh plan` counts against the measured peak of a later update, on random models.

Run it from the checkout's root, as `python -m benchmarks.plan_vs_measured`. It exits with 1 if they differ by over 10%.
On a GPU the peak is the allocator's. On CPUs it is the growth of the process, by Linux's own account.
"""

import argparse
import gc
import os
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.shapes import group
from benchmarks.workers import TINY, config_for, in_new_process, resident, start_worker, write_model
from rollmesh.config import Config
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.device import dtype_name, pick_device, pick_dtype
from rollmesh.models.info import outline_model
from rollmesh.sizing.count import compute_as_a_gpu_does, count
from rollmesh.sizing.estimate import estimate
from rollmesh.sizing.hardware import GIB, Hardware
from rollmesh.sizing.job import Job

LIMIT = 0.1
MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"


def compare(folder: str, settings: list[str], tokens: int, cap: int | None = None) -> tuple[int, int]:
    """The counted bytes and the measured ones. A GPU gives the learner no more than `cap`."""
    device = pick_device(0)
    dtype = dtype_name(pick_dtype("auto", device))
    config = config_for(folder, f"model.dtype={dtype}", f"learner.token_budget={tokens}", *settings)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the process at once
    try:
        measured = in_new_process(_measured, config, tokens, cap)
    finally:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
    return in_new_process(_counted, config, tokens, device.type == "cuda"), measured


def _counted(config: Config, tokens: int, on_gpu: bool) -> int:
    if on_gpu:
        compute_as_a_gpu_does()
    job = Job.of(config, outline_model(config.model), "local")
    found = estimate(job, Hardware.named("H100"), count(job, config.model.dtype, tokens), tokens)
    return next(phase.tensors for phase in found.phases if phase.name == "later updates")


def _measured(config: Config, tokens: int, cap: int | None) -> int:
    on_gpu = torch.cuda.is_available()
    if on_gpu and cap:
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
    with tempfile.TemporaryDirectory() as scratch:  # so that the libraries' code is in memory beforehand
        tiny = config.model.model_copy(update={"path": write_model(Path(scratch), MODELS[-1], **TINY)})
        _update(start_worker(config.model_copy(update={"model": tiny})), 256)
    gc.collect()
    before = torch.cuda.memory_allocated() if on_gpu else resident("VmRSS")
    worker = start_worker(config)
    _update(worker, 4)
    torch.cuda.reset_peak_memory_stats() if on_gpu else Path("/proc/self/clear_refs").write_text("5")
    if _update(worker, tokens).get("train/token_budget", tokens) < tokens:
        raise torch.OutOfMemoryError("the learner had to lower its budget")
    return (torch.cuda.max_memory_allocated() if on_gpu else resident("VmHWM")) - before


def _update(worker: LearnerWorker, tokens: int) -> dict[str, float]:
    """On two calls of so many tokens, nearly all of them sampled."""
    draw = random.Random(0)
    samples = [replace(group(draw, 2, tokens - 1, members=1)[0], group=number) for number in range(2)]
    return worker.update(samples, lr=1e-6, seed=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512, help="of each pass")
    tokens, errors = max(8, parser.parse_args().tokens), []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_model(Path(scratch), name)
            for kind, settings in {"full": [], "LoRA": ["model.lora_rank=16"]}.items():
                counted, measured = compare(folder, settings, tokens)
                errors.append(counted / measured - 1)
                sizes = f"counted {counted / GIB:5.2f} GiB, measured {measured / GIB:5.2f}"
                print(f"{name:36} {kind}  {sizes}  {errors[-1]:+.1%}", flush=True)
    sys.exit(max(map(abs, errors)) > LIMIT)


if __name__ == "__main__":
    main()
