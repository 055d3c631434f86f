"""Times whole GRPO steps of TRL's GRPOTrainer and of `rollmesh train`, one after the other, on this machine's CPUs."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workload import MODEL, NEW_TOKENS, PROMPTS, SAMPLES

from rollmesh.engines import vllm_build
from rollmesh.kernels import prefers_onednn

Steps = tuple[list[float], list[int]]
"""The seconds that each step took, and the tokens that it sampled."""

_VARIABLES = {"RAY_ADDRESS": "local", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _run(*arguments: str) -> None:
    command, here = [sys.executable, *arguments], Path(__file__).parent
    done = subprocess.run(command, cwd=here, env=os.environ | _VARIABLES, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def time_trl(steps: int, folder: Path) -> Steps:
    _run("trl_side.py", str(steps), str(folder))
    result = json.loads((folder / "steps.json").read_text())
    return result["seconds"], result["sampled"]


def time_rollmesh(steps: int, folder: Path, engine: str) -> Steps:
    settings = [
        f"model={{path: {MODEL}, dtype: float32, stop_tokens: []}}",
        "tasks.bench={env: workload:OneTurn, max_turns: 1}",
        f"rollout={{groups: {PROMPTS}, n: {SAMPLES}, max_tokens: {NEW_TOKENS}}}",
        f"engine.name={engine}",
        "eval.every=0",
        f"run.steps={steps}",
        f"run.dir={folder}",
    ]
    _run("-m", "rollmesh.jobs.cli", "train", *settings)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [row["time/step"] for row in rows], [row["train/tokens"] for row in rows]


def report(name: str, steps: Steps, baseline: float | None = None) -> float:
    (_, *seconds), sampled = steps
    if set(sampled) != {PROMPTS * SAMPLES * NEW_TOKENS}:
        sys.exit(f"{name} sampled {sampled} tokens in its steps, so the comparison would not be fair")
    median = statistics.median(seconds)
    each = ", ".join(f"{value:.1f}" for value in seconds)
    print(f"{name:24} {median:6.1f} s a step  {(baseline or median) / median:4.1f}x  ({each})", flush=True)
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="steps to take the median of, after one to warm up")
    steps = 1 + max(1, parser.parse_args().steps)
    kernel = "oneDNN (ROLLMESH_ONEDNN=0 gives it TRL's)" if prefers_onednn() else "torch's own, like TRL's"
    print(f"{os.cpu_count()} cores; rollmesh's matrix products are {kernel}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        baseline = report("TRL GRPOTrainer", time_trl(steps, Path(scratch, "trl")))
        report("rollmesh, Transformers", time_rollmesh(steps, Path(scratch, "transformers"), "transformers"), baseline)
        if vllm_build() == "cpu":
            report("rollmesh, vLLM", time_rollmesh(steps, Path(scratch, "vllm"), "vllm"), baseline)
        else:
            print("rollmesh, vLLM: not timed, as no CPU build of vLLM is installed")


if __name__ == "__main__":
    main()
