"""How many episodes each method needs to reach 80% held-out success, where plain GRPO starts under 10%.

Run it from the checkout's root, as `python -m benchmarks.few_episodes FOLDER`. Finished runs there are not repeated.
Every method gets the same rates, and is reported at the one that is best for it on a further seed.
"""

import argparse
import asyncio
import itertools
import re
import statistics
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.scripted_play import record
from rollmesh import Outcome
from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.envs.maze import Maze
from rollmesh.store.files import read_lines, read_versioned
from tests.support.miniwob import solution

TARGET, DEMOS, BATCH, TUNING_SEED = 0.8, 20, 16, 100
COMMON = ["rollout.groups=2", "rollout.n=8", "eval.every=2", "eval.episodes=30", "cluster.local=true"]
COMMON += [
    "run={viewer: false, save_every: 0, keep: 1, keep_best: false, callbacks: [benchmarks.few_episodes:reached]}"
]
TASKS = {
    "maze": "{env: benchmarks.few_episodes:SparseMaze, max_turns: 3, reply_prefix: I go one step, max_tokens: 1}",
    "web": """{env: miniwob, config: {tasks: click-option}, max_turns: 2, reply_prefix: 'click "', max_tokens: 8}""",
}
METHODS = {
    "grpo": [],
    "replay": ["replay.successes=2"],
    "reuse": ["replay.updates=3"],
    "selection": ["selection.candidates=4"],
    "replay+reuse": ["replay.successes=2", "replay.updates=3"],
    "demos": ["data.demos={folder}/demos.jsonl", "imitation.warmup_steps=8", "imitation.batch=10"],
    "distill": ["teacher.path={folder}/teacher"],
}

Curve = list[tuple[int, float]]


class SparseMaze(Maze):
    """Pays only at the exit."""

    async def step(self, reply: str) -> Outcome:
        outcome = await super().step(reply)
        return replace(outcome, reward=float(outcome.success))


def reached(metrics: Mapping[str, Any]) -> bool:
    return metrics.get("eval/task/success_rate", 0) >= TARGET


def solve(seed: int, seen: list[str]) -> str:
    if light := re.search(r"Light to the (\w+)", seen[-1]):
        return f"I go one step {light[1]}"
    return solution("click-option", seen[0])[len(seen) - 1]


class Experiment:
    """The runs on one task. The teacher is a student of the demonstrations, whose episodes are not counted."""

    def __init__(self, folder: Path, task: str, budget: int) -> None:
        self._folder, self._budget = folder, budget
        self._settings = [f"tasks.task={TASKS[task]}", *COMMON]
        folder.mkdir(parents=True, exist_ok=True)
        config = load_config([], [*self._settings, "engine={name: scripted, replies: [a]}"])
        items = run_preflight(config, training=True).schedule.upcoming("task", 1, DEMOS // 2)
        asyncio.run(record(folder / "demos.jsonl", "task", config.tasks["task"], solve, items))

    def curve(self, method: str, rate: float, seed: int) -> Curve:
        """Held-out success by the episodes played, demonstrations included."""
        if method == "distill" and not (self._folder / "teacher").exists():
            taught = self._train("demos", rate, TUNING_SEED)
            _rollmesh("export", f"run.dir={taught}", "--out", str(self._folder / "teacher"))
        curve, played = [], 0
        for row in read_lines(self._train(method, rate, seed) / "metrics.jsonl"):
            played += row.get("rollout/episodes", 0) + DEMOS * (method == "demos" and row["step"] == 1)
            if "eval/task/success_rate" in row:
                curve.append((played, row["eval/task/success_rate"]))
        return curve

    def cost(self, curve: Curve) -> int:
        """A run that never gets there costs its whole budget."""
        return next((played for played, success in curve if success >= TARGET), self._budget)

    def _train(self, method: str, rate: float, seed: int) -> Path:
        run = self._folder / f"{method}-{rate:g}-seed{seed}"
        if not ((run / "summary.json").exists() and read_versioned(run / "summary.json")["status"] == "finished"):
            own = [setting.format(folder=self._folder) for setting in METHODS[method]]
            steps = self._budget // BATCH + load_config([], own).imitation.warmup_steps
            _rollmesh(
                "train", *self._settings, *own, f"optim.lr={rate}", f"run={{dir: {run}, seed: {seed}, steps: {steps}}}"
            )
        return run


def _rollmesh(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "rollmesh.jobs.cli", *arguments], check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-5, 3e-5, 1e-4], help="with one, nothing is tuned")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budget", type=int, default=640, help="episodes for each run")
    options = parser.parse_args()
    figure = Figure(figsize=(4.8 * len(options.tasks), 3.4), layout="constrained")
    for task, axes in zip(options.tasks, figure.subplots(1, len(options.tasks), squeeze=False)[0], strict=True):
        experiment = Experiment(options.folder.absolute() / task, task, options.budget)
        for number, method in enumerate(options.methods):
            tuning = {rate: experiment.curve(method, rate, TUNING_SEED) for rate in options.rates if options.rates[1:]}
            rate = min(
                tuning, key=lambda rate: (experiment.cost(tuning[rate]), -tuning[rate][-1][1]), default=options.rates[0]
            )
            curves = [experiment.curve(method, rate, seed) for seed in range(options.seeds)]
            costs, missed = list(map(experiment.cost, curves)), sum(curve[-1][1] < TARGET for curve in curves)
            figures = f"median {statistics.median(costs):g} ({min(costs)} to {max(costs)}), {missed} never got there"
            print(f"{task:5} {method:13} lr {rate:<7g} {figures}", flush=True)
            for curve, label in itertools.zip_longest(curves, [method]):
                axes.plot(*zip(*curve, strict=True), color=f"C{number}", label=label, linewidth=1)
        axes.set(title=task, xlabel="episodes played", ylabel="held-out success", ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(options.folder / "few-episodes.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
