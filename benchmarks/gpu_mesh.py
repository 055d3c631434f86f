"""Checks and times whole steps of `rollmesh train` on the GPUs that it finds, or else on CPUs.

Run it from the checkout's root, as `python -m benchmarks.gpu_mesh [key=value ...]`. It exits with 1 if a check fails.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks.steps import describe, run_rollmesh


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="such as learner.workers=2 or model.path=...")
    parser.add_argument("--steps", type=int, default=3, help="steps to take the median of, after one to warm up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        # The run itself stops if the sampler and the learner disagree, as they would after a failed weight update.
        rows = run_rollmesh("long-prompts", max(1, options.steps), folder, options.settings, {})
        print(folder.with_suffix(".log").read_text(), end="")
        checks = {
            "every step had a finite gradient that was not zero": all(
                0 < (row.get("train/grad_norm") or 0) < math.inf for row in rows
            ),
            "no episode met a fault": not any(row["rollout/faults"] for row in rows),
            "a checkpoint was saved": any(folder.glob("checkpoints/step-*")),
        }
    for name, passed in checks.items():
        print("ok    " if passed else "FAILED", name)
    print(f"largest log-prob gap {max(row['train/logprob_gap'] for row in rows):.1e}; {describe(rows)}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
