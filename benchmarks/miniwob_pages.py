"""Trains one SmolLM2 on eight MiniWoB++ pages together: a warm start from a scripted solver, and then GRPO.

Run it from the checkout's root, as `python -m benchmarks.miniwob_pages FOLDER [KEY=VALUE]...`. It resumes.
"""

import argparse
import asyncio
import random
import re
import statistics
import time
from pathlib import Path

import rollmesh
from benchmarks.scripted_play import played, record
from rollmesh.config import load_config
from rollmesh.types import FIRST_EVAL_SEED
from rollmesh.utils.metric_keys import components_of
from tests.support.miniwob import TASKS, solution

DEMOS_A_PAGE, HELD_OUT_A_PAGE, CHANCE_A_PAGE, WARM_START = 4, 20, 50, 8
SETTINGS = {
    "tasks": {"web": {"env": "miniwob", "config": {"tasks": list(TASKS)}, "max_turns": 3, "max_concurrent": 16}},
    "rollout": {"n": 4, "groups": 8, "max_tokens": 16},
    "imitation": {"batch": 8, "warmup_steps": WARM_START, "warmup_lr": 1e-4, "weight": 0},
    "eval": {"every": WARM_START, "episodes": HELD_OUT_A_PAGE * len(TASKS)},
    "run": {"steps": 3 * WARM_START, "save_every": WARM_START, "viewer": False},
    "cluster": {"local": True},
}


def solve(seed: int, seen: list[str]) -> str:
    return solution(TASKS[seed % len(TASKS)], seen[0])[len(seen) - 1]


def guess(seed: int, seen: list[str]) -> str:
    """Any click on an element, or any of the instruction's quoted texts typed into any field, with equal chances."""
    actions = [f"click {number}" for number in re.findall(r"^\[(\d+)\]", seen[-1], re.MULTILINE)]
    texts = re.findall(r'"[^"]*"', seen[0].partition("\n")[0])
    actions += [f"type {number} {text}" for number in re.findall(r"\[(\d+)\] input", seen[-1]) for text in texts]
    return random.Random(f"{seed} {len(seen)}").choice(actions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    demos, task, began = (
        options.folder / "demos.jsonl",
        load_config([{"tasks": SETTINGS["tasks"]}]).tasks["web"],
        time.time(),
    )
    asyncio.run(record(demos, "web", task, solve, range(DEMOS_A_PAGE * len(TASKS))))
    run = rollmesh.train([SETTINGS, f"data.demos={demos}", f"run.dir={options.folder / 'run'}", *options.settings])
    print(f"\n{run.summary['episodes']} episodes of RL; {(time.time() - began) / 60:.0f} minutes in this command")

    seeds = range(FIRST_EVAL_SEED, FIRST_EVAL_SEED + CHANCE_A_PAGE * len(TASKS))
    guessed = asyncio.run(played("web", task, guess, seeds)).values()
    columns = {
        "chance": {
            name: statistics.fmean(one.components[name] for one in guessed if name in one.components) for name in TASKS
        }
    }
    columns |= {f"step {row['step']}": rates for row in run.metrics if (rates := components_of(row, "eval/web"))}
    print(f"{'':16}" + "".join(f"{title:>9}" for title in columns))
    for name in TASKS:
        print(f"{name:16}" + "".join(f"{rates[name]:9.0%}" for rates in columns.values()))
    print(f"{'mean':16}" + "".join(f"{statistics.fmean(rates.values()):9.1%}" for rates in columns.values()))


if __name__ == "__main__":
    main()
