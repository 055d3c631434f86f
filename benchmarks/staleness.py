"""Steps an hour and final success at staleness 0 and 2, on the default maze with a wait in each episode.

Run it from the checkout's root, as `python -m benchmarks.staleness`. Choose `--wait` to equal the compute time.
"""

import argparse
import asyncio
import contextlib
import io
import os
import statistics
import tempfile
from pathlib import Path

from rollmesh import Outcome
from rollmesh.envs.maze import Maze
from tests.support.commands import Command, rows_of


class SlowMaze(Maze):
    async def finish(self) -> Outcome | None:
        await asyncio.sleep(float(os.environ["MAZE_WAIT"]))
        return await super().finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait", type=float, default=7, help="seconds in each episode")
    parser.add_argument("--steps", type=int, default=12)
    options, first = parser.parse_args(), None
    settings = ["tasks.maze.env=benchmarks.staleness:SlowMaze"]
    settings += ["engine.name=transformers", f"run.steps={options.steps}", "eval={every: 1000, at_start: false}"]
    os.environ["MAZE_WAIT"] = str(options.wait)
    for staleness in 0, 2:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            own = f"rollout.max_staleness={staleness}", f"run.dir={folder}"
            with Command("rollmesh", "train", *settings, *own) as command:
                assert command.process.wait() == 0, command.output
            rows = rows_of(Path(folder))
        seconds = statistics.fmean(row["time/step"] for row in rows)
        first = first or seconds
        speed = f"{3600 / seconds:.0f} steps an hour ({first / seconds:.2f}x)"
        compute = "" if staleness else f"; a step computes for {seconds - options.wait:.1f} s"
        print(f"staleness {staleness}: {speed}, success {rows[-1]['eval/maze/success_rate']:.0%}{compute}", flush=True)


if __name__ == "__main__":
    main()
