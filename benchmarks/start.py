"""Seconds from the default `rollmesh train` to its first step, beside those of merely loading the model.

Run it from the checkout's root, as `python -m benchmarks.start [ENGINE ...]`, with the model already downloaded.
The engine `local` stands for `cluster.local=true`. With `--against`, another checkout's runs take turns with these.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.report import RUNS, spread
from benchmarks.workload import MODEL

_LOAD = f"import torch, transformers; transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)"
_MARKS = {"starting 1": "Ray is up", " ready:": "the parts are ready", "eval ": "evaluated", "step ": "first step"}


def load_seconds() -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", _LOAD], check=True, capture_output=True)
    return time.monotonic() - started


def first_step(engine: str, checkout: Path) -> dict[str, float]:
    """When each mark was last printed."""
    setting, seconds = "cluster.local=true" if engine == "local" else f"engine.name={engine}", {}
    variables = os.environ | {"PYTHONPATH": str(checkout), "RAY_ADDRESS": "local"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rollmesh.jobs.cli", "train", setting, f"run.dir={folder}"]
        started = time.monotonic()
        with subprocess.Popen(command, cwd=checkout, env=variables, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if mark := next((mark for text, mark in _MARKS.items() if text in line), None):
                    seconds[mark] = time.monotonic() - started
                if mark == "first step":
                    process.kill()
                    return seconds
    sys.exit(f"the run on {engine} ended before its first step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", default=["local", "transformers", "vllm"])
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="a checkout of another commit")
    options = parser.parse_args()
    checkouts = [Path.cwd(), *([options.against.resolve()] if options.against else [])]
    figures: dict[tuple[str, Path], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _, engine, checkout in itertools.product(range(RUNS), options.engines, checkouts):
        time.sleep(2)  # for the last run's processes to end
        load, seconds = load_seconds(), first_step(engine, checkout)
        for name, figure in {"loading alone": load, **seconds, "multiple": seconds["first step"] / load}.items():
            figures[engine, checkout][name].append(figure)
    for (engine, checkout), own in figures.items():
        print(f"{engine}, in {checkout}: " + "; ".join(f"{name} {spread(runs)}" for name, runs in own.items()))


if __name__ == "__main__":
    main()
