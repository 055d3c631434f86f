"""Times whole GRPO steps of TRL's GRPOTrainer and of `rollmesh train`, in turns, on this machine's CPUs.

Run it from the checkout's root, as `python -m benchmarks.step_vs_trl`. Speeds are relative to the first side.
"""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.report import RUNS, spread
from benchmarks.steps import Rows, describe, median, run, run_rollmesh
from benchmarks.workload import SHAPES
from rollmesh.engines import vllm_build
from rollmesh.models.cpu_kernels import prefers_onednn

SIDES = {
    "trl": "TRL, Transformers",
    "trl-vllm": "TRL, vLLM",
    "transformers": "rollmesh, Transformers",
    "vllm": "rollmesh, vLLM",
}
_VARIABLES = {"RAY_ADDRESS": "local", "CUDA_VISIBLE_DEVICES": ""}


def time_side(side: str, shape: str, steps: int) -> Rows:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        if side.startswith("trl"):
            rows = run(["-m", "benchmarks.trl_side", side, shape, str(steps), str(folder)], folder, _VARIABLES)
        else:
            rows = run_rollmesh(shape, steps, folder, ["model.dtype=float32", f"engine.name={side}"], _VARIABLES)
    sampled = {row["train/tokens"] for row in rows[1:]}
    if sampled != {SHAPES[shape].sampled_tokens}:
        sys.exit(f"{SIDES[side]} sampled {sampled} tokens in its steps, so the comparison would not be fair")
    return rows


def compare(shape: str, sides: list[str], runs: int, steps: int) -> None:
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for _, side in itertools.product(range(runs), sides):
        rows = time_side(side, shape, steps)
        seconds[side].append(median(rows, "time/step"))
        print(f"  {SIDES[side]:24} {describe(rows)}", flush=True)
    for side, own in seconds.items():
        speeds = [first / one for first, one in zip(seconds[sides[0]], own, strict=True)]
        print(f"{shape}: {SIDES[side]:24} {spread(own)} s, speed {spread(speeds)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=RUNS, help="of each side, for each shape")
    parser.add_argument("--steps", type=int, default=1, help="that a run takes the median of, after one to warm up")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["trl", "vllm"])
    options = parser.parse_args()
    if vllm_build() != "cpu" and any(side.endswith("vllm") for side in options.sides):
        parser.error("no CPU build of vLLM is installed; try --sides trl transformers")
    kernel = "oneDNN (ROLLMESH_ONEDNN=0 gives it TRL's)" if prefers_onednn() else "torch's own, like TRL's"
    print(f"{os.cpu_count()} cores; rollmesh's matrix products are {kernel}", flush=True)
    for shape in options.shapes:
        compare(shape, options.sides, max(1, options.runs), max(1, options.steps))


if __name__ == "__main__":
    main()
