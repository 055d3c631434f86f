"""Measures each learner worker's peak memory while it loads a random model of 0.4B parameters, beyond an idle process.

Run it on Linux from the checkout's root, as `python -m benchmarks.load_memory [SETTING ...]`. On CPUs the figure has
what a GPU would hold too: the worker's slice, and the layer that a start-up probe is in. It counts the pages of files
that are mapped. It exits with 1 unless the median is under 0.7 times the whole model in float32.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.workers import resident
from rollmesh.config import load_config
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.info import empty_model, inspect_model, load_pretrained
from tests.support.models import make_model

LIMIT = 0.7
SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 26, "initializer_range": 0.02}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}


def write_model(folder: Path, vocabulary: int) -> None:
    """In bfloat16 and with tied embeddings, as small models are published."""
    with tempfile.TemporaryDirectory() as scratch:
        make_model(folder)  # for its tokenizer
        make_model(scratch, vocab_size=vocabulary, **SHAPE, **HEADS)
        load_pretrained(scratch, torch.bfloat16).save_pretrained(folder)


def load(folder: Path, settings: list[str], store: Path, rank: int, workers: int) -> tuple[int, float]:
    """The peak in bytes, and the seconds."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=workers, rank=rank)
    config = load_config([], [f"model.path={folder}", *settings])
    model = inspect_model(config.model)
    empty_model(str(folder))  # an idle process has imported the model's code
    if model.adapter:
        import_module("peft")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle, start = resident("VmRSS"), time.monotonic()
    LearnerWorker(model, config, torch.device("cpu"))
    found = resident("VmHWM") - idle, time.monotonic() - start
    dist.barrier()
    dist.destroy_process_group()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help="such as model.lora_rank=16")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--vocabulary", type=int, default=49152)
    options = parser.parse_args()
    workers, runs = options.workers, []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        write_model(folder, options.vocabulary)
        whole = 4 * empty_model(str(folder)).num_parameters()
        print(f"{whole / 4e9:.2f}B parameters, {whole / 1e9:.2f} GB in float32", flush=True)
        for run in range(options.runs):
            store = Path(scratch) / f"store-{run}"
            with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
                loads = [pool.submit(load, folder, options.settings, store, rank, workers) for rank in range(workers)]
                runs.append([one.result() for one in loads])
    medians = []
    for rank, own in enumerate(zip(*runs, strict=True)):
        shares = [peak / whole for peak, _ in own]
        medians.append(statistics.median(shares))
        print(
            f"worker {rank}: {medians[-1] * whole / 1e9:.2f} GB, {medians[-1]:.2f}x the float32 model "
            f"({min(shares):.2f} to {max(shares):.2f}), in {statistics.median(seconds for _, seconds in own):.0f} s"
        )
    sys.exit(max(medians) >= LIMIT)


if __name__ == "__main__":
    main()
