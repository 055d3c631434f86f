"""Steps an hour and final success at staleness 0 and 2, on the default maze with a wait in each episode.

Run it from the checkout's root, as `python -m benchmarks.staleness`. Choose `--wait` to equal the compute time.
A step's work shrinks as the maze is learned; with `optim.lr=0`, both runs do the same work.
"""

import argparse
import asyncio
import contextlib
import io
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from rollmesh import Outcome
from rollmesh.envs.maze import Maze
from tests.support.commands import Command, rows_of


class SlowMaze(Maze):
    async def finish(self) -> Outcome | None:
        await asyncio.sleep(float(os.environ["MAZE_WAIT"]))
        return await super().finish()


def mean(rows: list[dict[str, Any]], part: str) -> float:
    return statistics.fmean(row.get(f"time/{part}", 0) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for both runs")
    parser.add_argument("--wait", type=float, default=10, help="seconds in each episode")
    parser.add_argument("--steps", type=int, default=12)
    options, first = parser.parse_args(), None
    settings = ["tasks.maze.env=benchmarks.staleness:SlowMaze"]
    settings += ["engine.name=transformers", f"run.steps={options.steps}", "eval={every: 1000, at_start: false}"]
    os.environ["MAZE_WAIT"] = str(options.wait)
    for staleness in 0, 2:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            own = f"rollout.max_staleness={staleness}", f"run.dir={folder}"
            with Command("rollmesh", "train", *settings, *options.settings, *own) as command:
                assert command.process.wait() == 0, command.output
            rows = rows_of(Path(folder))
        steady = rows[1:-2]  # the first step fills the pipeline, and the last two start no batch
        rates = [3600 / mean(own, "step") for own in (rows, steady)]
        first = first or rates
        whole, full = (f"{rate:.0f} ({rate / base:.2f}x)" for rate, base in zip(rates, first, strict=True))
        parts = ", ".join(f"{part} {mean(steady, part):.1f} s" for part in ("collect", "probe", "update", "publish"))
        compute = "" if staleness else f"; a step computes for {mean(steady, 'step') - options.wait:.1f} s"
        print(
            f"staleness {staleness}: success {rows[-1]['eval/maze/success_rate']:.0%}; steps an hour {whole}, and "
            f"with the pipeline full {full}: {parts}{compute}",
            flush=True,
        )


if __name__ == "__main__":
    main()
