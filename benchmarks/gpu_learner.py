"""Checks and times the learner on one GPU, without Ray, vLLM or a network, and writes the results as a table.

Run it from the checkout's root, as `python -m benchmarks.gpu_learner`. It exits with 1 if a check fails. The models are
random, and of published sizes. Without a GPU they are small, so that the times say little.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.gpu_checks import gradients, learning, memory, speed
from benchmarks.gpu_checks.rows import HEADER, Row, attempt
from benchmarks.workers import TINY, write_model

_SMALLEST, _SMALL, _LARGE = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
)
_RECOMPUTE, _LORA = "learner.gradient_checkpointing=true", "model.lora_rank=16"
PARTS = "flex", "gradients", "speed", "learning", "memory"


def rows_of(part: str, scratch: Path, longest: int) -> Iterator[Row]:
    on_gpu = torch.cuda.is_available()

    def model(name: str, **changes: int) -> str:
        folder = scratch / "-".join([name, *map(str, changes.values())])
        return str(folder) if folder.exists() else write_model(folder, name, **changes)

    size = {} if on_gpu else TINY
    if part == "flex":
        yield from gradients.flex_rows(model(_SMALL, **size))
    elif part == "gradients":
        yield from gradients.gradient_rows(model(_SMALL, **size or {"num_hidden_layers": 4}))
    elif part == "speed":
        yield from speed.speed_rows(model(_LARGE, **size), 8192 if on_gpu else 512)
    elif part == "learning":  # of all tokens, only the tokenizer's own have a text
        folder, lr = model(_SMALL, **size | {"vocab_size": 320}), 1e-5 if on_gpu else 1e-2
        yield attempt(learning.WHAT, partial(learning.learning_row, folder, lr))
    elif on_gpu:
        yield memory.memory_row("0.5B with LoRA", model(_SMALL), [_RECOMPUTE, _LORA], longest, 8)
        yield memory.memory_row("0.5B in full", model(_SMALL), [], 4096, 22)
        yield memory.memory_row("1.5B with LoRA", model(_LARGE), [_RECOMPUTE, _LORA], longest, 22)
    else:
        yield memory.memory_row("135M with LoRA", model(_SMALLEST), [_LORA], 256, 8)
        yield memory.memory_row("135M in full", model(_SMALLEST), [], 256, 22)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest", type=int, default=32768, help="tokens of the largest pass on a GPU")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.md"), help="where the table goes")
    options, began, failed = parser.parse_args(), time.monotonic(), False
    os.environ["HF_HUB_OFFLINE"] = "1"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPUs"
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", buffering=1) as table, tempfile.TemporaryDirectory() as scratch:

        def write(line: object) -> None:
            for stream in (sys.stdout, table):
                print(line, file=stream, flush=True)

        write(f"On {device}, with torch {torch.__version__} and Transformers {transformers.__version__}.\n\n{HEADER}")
        for part in options.only:
            rows = rows_of(part, Path(scratch), max(1024, options.longest))
            while row := attempt(part, partial(next, rows, None)):
                write(row)
                failed |= row.passed is False
            gc.collect()
            torch.cuda.empty_cache()
        write(f"\n{'A check failed' if failed else 'No check failed'}, in {time.monotonic() - began:.0f} s.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
