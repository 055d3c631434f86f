"""Times whole GRPO steps of TRL's GRPOTrainer and of `rollmesh train`, one after the other, on this machine's CPUs.

Run it from the checkout's root, as `python -m benchmarks.step_vs_trl`. Speeds are relative to the first side.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.steps import Rows, describe, median, run, run_rollmesh
from benchmarks.workload import NEW_TOKENS, PROMPTS, SAMPLES
from rollmesh.engines import vllm_build
from rollmesh.models.cpu_kernels import prefers_onednn

SIDES = {
    "trl": "TRL, Transformers",
    "trl-vllm": "TRL, vLLM",
    "transformers": "rollmesh, Transformers",
    "vllm": "rollmesh, vLLM",
}
_VARIABLES = {"RAY_ADDRESS": "local", "CUDA_VISIBLE_DEVICES": ""}


def time_side(side: str, steps: int, folder: Path) -> Rows:
    if side.startswith("trl"):
        rows = run(["-m", "benchmarks.trl_side", side, str(steps), str(folder)], folder, _VARIABLES)
    else:
        rows = run_rollmesh(steps, folder, ["model.dtype=float32", f"engine.name={side}"], _VARIABLES)
    sampled = {row["train/tokens"] for row in rows[1:]}
    if sampled != {PROMPTS * SAMPLES * NEW_TOKENS}:
        sys.exit(f"{SIDES[side]} sampled {sampled} tokens in its steps, so the comparison would not be fair")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="steps to take the median of, after one to warm up")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["trl", "transformers", "vllm"])
    options = parser.parse_args()
    kernel = "oneDNN (ROLLMESH_ONEDNN=0 gives it TRL's)" if prefers_onednn() else "torch's own, like TRL's"
    print(f"{os.cpu_count()} cores; rollmesh's matrix products are {kernel}", flush=True)
    baseline = 0.0
    for side in options.sides:
        if side.endswith("vllm") and vllm_build() != "cpu":
            print(f"{SIDES[side]:24} not timed, as no CPU build of vLLM is installed")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            rows = time_side(side, max(1, options.steps), Path(scratch, "run"))
        baseline = baseline or median(rows, "time/step")
        print(f"{SIDES[side]:24} {baseline / median(rows, 'time/step'):.1f}x  {describe(rows)}", flush=True)


if __name__ == "__main__":
    main()
