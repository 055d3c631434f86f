"""Kills the driver of a run on terminal tasks midway, and counts what a real Docker daemon is left with.

Run it as root from the checkout's root, as `python -m benchmarks.containers`. A fault or a leftover exits with 1.
"""

import argparse
import tempfile
import time
from pathlib import Path

from tests.support.commands import Command, rows_of
from tests.support.containers import Containers, fenced
from tests.support.processes import wait_for

GROUPS, MEMBERS = 5, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=200)
    steps = max(-(-parser.parse_args().episodes // (GROUPS * MEMBERS)), 2)
    with tempfile.TemporaryDirectory() as scratch, Containers().started() as docker:
        folder = Path(scratch)
        replies = [fenced("sleep 999 & ls").replace("\n", "\\n"), "Done."]
        arguments = [
            "tasks.samples={env: terminal, holdout: 0}",
            f'engine={{name: scripted, replies: ["{replies[0]}", "{replies[1]}"]}}',
            f"rollout={{groups: {GROUPS}, n: {MEMBERS}, max_tokens: 64}}",
            f"run={{dir: {folder}, steps: {steps}, save_every: 1}}",
            "eval.every=0",
        ]

        def midway() -> bool:
            done = len(rows_of(folder)) if (folder / "metrics.jsonl").exists() else 0
            return done >= steps // 2 and any(name.endswith("-default") for name in docker.everything())

        with Command("rollmesh", "train", *arguments, RAY_ADDRESS="local") as driver:
            driver.wait_until(midway)
            held = docker.everything()
            driver.process.kill()
            killed = time.monotonic()
            wait_for(lambda: not docker.everything(), 120)
            gone, done = time.monotonic() - killed, len(rows_of(folder))
        with Command("rollmesh", "train", *arguments, RAY_ADDRESS="local") as driver:
            status = driver.status()
        rows, left = rows_of(folder), docker.everything()
    print(f"killed after {done * GROUPS * MEMBERS} episodes, with {len(held)} containers and networks")
    print(f"all were gone {gone:.0f} s later")
    print(
        f"resumed to {len(rows) * GROUPS * MEMBERS} episodes, with {sum(row['rollout/faults'] for row in rows)} faults"
    )
    print(f"left at the end: {sorted(left) or 'nothing'}")
    raise SystemExit(bool(status or left or any(row["rollout/faults"] for row in rows)))


if __name__ == "__main__":
    main()
