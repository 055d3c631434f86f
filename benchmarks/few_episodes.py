"""How many episodes each method needs to reach 80% held-out success, where plain GRPO starts under 10%.

Run it from the checkout's root, as `python -m benchmarks.few_episodes FOLDER`. Finished runs there are not repeated.
Plain GRPO has the default batch, and every other method is added to the recipe `scarce`.
GRPO and `scarce` each get the rate that is best on a further seed, and the added methods take that of `scarce`.
"""

import argparse
import asyncio
import itertools
import re
import shutil
import statistics
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import rollmesh
from benchmarks.scripted_play import record
from rollmesh import Env, Observation, Outcome
from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.store.files import read_lines, read_versioned

TARGET, DEMOS, EVAL_EPISODES_APART, WARM_START, TUNING_SEED = 0.8, 20, 32, 12, 100
COMMON = {
    "eval": {"episodes": 20},
    "cluster": {"local": True},
    "run": {"viewer": False, "save_every": 0, "keep_best": False, "callbacks": ["benchmarks.few_episodes:reached"]},
}
TASKS = {
    "forks": {
        "env": "benchmarks.few_episodes:Forks",
        "max_turns": 4,
        "reply_prefix": "I turn",
        "max_tokens": 1,
        "holdout": 0.15,
    },
    "web": {
        "env": "miniwob",
        "config": {"tasks": ["focus-text-2", "click-tab"]},
        "max_turns": 1,
        "reply_prefix": "click",
        "max_tokens": 2,
        "max_concurrent": 8,
    },
}
RATES = {"forks": [3e-6, 1e-5, 3e-5], "web": [1e-5, 3e-5, 1e-4]}
METHODS = "grpo", "scarce", "replay", "reuse", "selection", "demos", "distill"
WAYS = dict.fromkeys(("cat", "dog", "cow"), "left") | dict.fromkeys(("3", "5", "8"), "right")
ROUTES = list(itertools.product(WAYS, repeat=4))

Curve = list[tuple[int, float]]


class Forks(Env):
    """At each fork a sign says which way to turn, by a rule that is never stated. Only the last turn pays."""

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int:
        return len(ROUTES)

    def system_prompt(self) -> str:
        return "Turn left or right."

    async def reset(self, seed: int) -> Observation:
        self._signs, self._lost = list(ROUTES[seed]), False
        return Observation(self._signs[0])

    async def step(self, reply: str) -> Outcome:
        self._lost |= not reply.endswith(WAYS[self._signs.pop(0)])
        if self._signs:
            return Outcome(Observation(self._signs[0]))
        return Outcome(Observation(""), float(not self._lost), done=True, success=not self._lost)


def reached(metrics: Mapping[str, Any]) -> bool:
    return metrics.get("eval/task/success_rate", 0) >= TARGET


def solve(seed: int, seen: list[str]) -> str:
    """On both pages, the instruction's digit is the number of the element to click."""
    if seen[-1] in WAYS:
        return f"I turn {WAYS[seen[-1]]}"
    return "click " + re.findall(r"\d", seen[0])[0]


class Experiment:
    """The runs on one task. The teacher is a student of the demonstrations, whose episodes are not counted."""

    def __init__(self, folder: Path, task: str, budget: int) -> None:
        self._folder, self._budget = folder, budget
        self._settings = COMMON | {"tasks": {"task": TASKS[task]}}
        self._teacher = folder / "teacher"
        folder.mkdir(parents=True, exist_ok=True)

    def curve(self, method: str, rate: float, seed: int) -> Curve:
        """Held-out success by the episodes played, demonstrations included."""
        run = self._folder / f"{method}-{rate:g}-seed{seed}"
        if not _has_finished(run):
            self._train(run, method, rate, seed)
            shutil.rmtree(run / "checkpoints")
        curve, played = [], 0
        for row in read_lines(run / "metrics.jsonl"):
            played += row.get("rollout/episodes", 0) + DEMOS * (method == "demos" and row["step"] == 1)
            if "eval/task/success_rate" in row:
                curve.append((played, row["eval/task/success_rate"]))
        return curve

    def cost(self, curve: Curve) -> int:
        """A run that never gets there costs its whole budget."""
        return next((played for played, success in curve if success >= TARGET), self._budget)

    def best_rate(self, method: str, rates: Sequence[float]) -> float:
        """The one that gets there first. Where none does, the one with the highest mean success."""
        if len(rates) == 1:
            return rates[0]
        curves = {rate: self.curve("grpo" if method == "grpo" else "scarce", rate, TUNING_SEED) for rate in rates}
        return min(rates, key=lambda rate: (self.cost(curves[rate]), -statistics.mean(dict(curves[rate]).values())))

    def _train(self, run: Path, method: str, rate: float, seed: int) -> Any:
        recipes = [] if method == "grpo" else ["scarce"]
        rollout = load_config(recipes).rollout
        batch = rollout.n * rollout.groups
        steps = self._budget // batch + WARM_START * (method == "demos")
        own = {
            "optim": {"lr": rate},
            "eval": {"every": EVAL_EPISODES_APART // batch},
            "run": {"dir": str(run), "seed": seed, "steps": steps},
        }
        with redirect_stdout(sys.stderr):
            return rollmesh.train([*recipes, self._method(method, rate, seed), self._settings, own])

    def _method(self, method: str, rate: float, seed: int) -> Any:
        if method == "demos":
            imitation = {"warmup_steps": WARM_START, "warmup_lr": 1e-4, "batch": DEMOS // 2}
            return {"data": {"demos": str(self._demonstrate(seed))}, "imitation": imitation}
        if method == "distill" and not self._teacher.exists():
            self._train(self._folder / "taught", "demos", rate, TUNING_SEED).export(self._teacher)
            shutil.rmtree(self._folder / "taught" / "checkpoints")
        return {
            "grpo": {},
            "replay": {"replay": {"successes": 1}},
            "reuse": {"replay": {"updates": 2}},
            "selection": {"selection": {"candidates": 4}},
            "scarce": {},
            "distill": {"teacher": {"path": str(self._teacher)}},
        }[method]

    def _demonstrate(self, seed: int) -> Path:
        """On items that a run with this seed trains on."""
        path = self._folder / f"demos-seed{seed}.jsonl"
        if not path.exists():
            config = load_config([self._settings], [f"run.seed={seed}", "engine={name: scripted, replies: [a]}"])
            items = run_preflight(config, training=True).schedule.upcoming("task", 1, DEMOS // 4)
            asyncio.run(record(path, "task", config.tasks["task"], solve, items))
        return path


def _has_finished(run: Path) -> bool:
    summary = run / "summary.json"
    return summary.exists() and read_versioned(summary)["status"] == "finished"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rates", nargs="+", type=float, help="to choose from, in place of each task's own three")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budget", type=int, default=320, help="episodes for each run")
    options = parser.parse_args()
    figure = Figure(figsize=(4.8 * len(options.tasks), 3.4), layout="constrained")
    for task, axes in zip(options.tasks, figure.subplots(1, len(options.tasks), squeeze=False)[0], strict=True):
        experiment = Experiment(options.folder.absolute() / task, task, options.budget)
        for method in options.methods:
            rate = experiment.best_rate(method, options.rates or RATES[task])
            curves = [experiment.curve(method, rate, seed) for seed in range(options.seeds)]
            costs, missed = list(map(experiment.cost, curves)), sum(curve[-1][1] < TARGET for curve in curves)
            figures = f"median {statistics.median(costs):g} of {costs}; {missed} never got there"
            print(f"{task:5} {method:9} lr {rate:<6g} {figures}", flush=True)
            for curve, label in itertools.zip_longest(curves, [method]):
                axes.plot(*zip(*curve, strict=True), color=f"C{METHODS.index(method)}", label=label, linewidth=1)
        axes.set(title=task, xlabel="episodes played", ylabel="held-out success", ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(options.folder / "few-episodes.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
