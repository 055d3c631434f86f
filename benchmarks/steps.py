"""Runs a trainer on the workload as a process of its own, and reports its steps."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workload import MODEL, SAMPLES, SHAPES, tool_template

Rows = list[dict[str, Any]]


def run(arguments: Sequence[str], folder: Path, variables: Mapping[str, str]) -> Rows:
    """The rows of the folder's metrics.jsonl; each with the CPU seconds since the last, its own and others'."""
    metrics, log = folder / "metrics.jsonl", folder.with_suffix(".log")
    readings = [_cpu_seconds()]
    with log.open("w") as output:
        environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        process = subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        while True:
            ended = process.poll() is not None
            while metrics.exists() and metrics.read_text().count("\n") >= len(readings):
                readings.append(_cpu_seconds())
            if ended:
                break
            time.sleep(0.1)
    if process.returncode:
        sys.exit(log.read_text())
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    for row, before, after in zip(rows, readings, readings[1:], strict=False):
        row["cpu/own"] = after[0] - before[0]
        row["cpu/others"] = after[1] - before[1] - row["cpu/own"]
    return rows


def run_rollmesh(name: str, steps: int, folder: Path, settings: Sequence[str], variables: Mapping[str, str]) -> Rows:
    shape = SHAPES[name]
    workload = [
        f"model={{path: {MODEL}, stop_tokens: []}}",
        *([f"model.chat_template={tool_template()}"] if shape.turns > 1 else []),
        f"tasks.bench={{env: benchmarks.workload:Played, max_turns: {shape.turns}, config: {{shape: {name}}}}}",
        f"rollout={{groups: {shape.prompts}, n: {SAMPLES}, max_tokens: {shape.new_tokens}}}",
        "eval.every=0",
        f"run.steps={1 + steps}",
    ]
    return run(["-m", "rollmesh.jobs.cli", "train", *workload, *settings, f"run.dir={folder}"], folder, variables)


def median(rows: Rows, key: str) -> float:
    """Of all steps but the first, which warms up."""
    return statistics.median(row[key] for row in rows[1:])


def describe(rows: Rows) -> str:
    each = ", ".join(f"{row['time/step']:.1f}" for row in rows[1:])
    phases = [name for name in ("collect", "update", "publish") if f"time/{name}" in rows[-1]]
    parts = "".join(f"; {name} {median(rows, f'time/{name}'):.1f} s" for name in phases)
    cpu = f"{median(rows, 'cpu/own'):.0f} CPU seconds, beside {median(rows, 'cpu/others'):.0f} of other programs"
    return f"{median(rows, 'time/step'):.1f} s a step ({each}){parts}; {cpu}"


def _cpu_seconds() -> tuple[float, float]:
    """Those of this process with its descendants, and those of the whole machine."""
    root, own = psutil.Process(), 0.0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            own += sum(process.cpu_times()[:4])
    machine = psutil.cpu_times()
    return own, machine.user + machine.nice + machine.system
