"""What the mesh itself costs: real `rollmesh train` runs with the scripted engine and an environment that does nothing.

Run it from the checkout's root, as `python -m benchmarks.mesh [ROW ...]`. All figures are read from the run folders.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import PIL.Image
import psutil

from benchmarks.report import RUNS, spread
from rollmesh import Env, Observation, Outcome
from rollmesh.store.episode_log import EpisodeLog
from rollmesh.store.files import read_lines
from tests.support.commands import DRY, Cluster, Command

_PARTS = {"driver": "rollmesh train", **{name: f":{name}" for name in ("Collector", "EnvProxy", "Policy", "Session")}}


class Empty(Env):
    """A share `slow` of its steps takes `seconds`. With `pixels`, it shows a new square of noise in each episode."""

    async def reset(self, seed: int) -> Observation:
        side = self.config.get("pixels")
        return Observation(".", [PIL.Image.frombytes("L", (side, side), random.randbytes(side**2))] if side else [])

    async def step(self, reply: str) -> Outcome:
        if random.random() < self.config.get("slow", 0):
            await asyncio.sleep(self.config["seconds"])
        return Outcome(Observation("."))


class Straggles(Env):
    """An episode takes 1 s; but in each batch of 32, one takes 60 s. They count themselves off in a `folder`."""

    async def reset(self, seed: int) -> Observation:
        with Path(self.config["folder"], str(step := self.training_progress.step)).open("ab", buffering=0) as file:
            file.write(b".")
            self._seconds = 60 if file.tell() == random.Random(step).randint(1, 32) else 1
        return Observation(".")

    async def step(self, reply: str) -> Outcome:
        await asyncio.sleep(self._seconds)
        return Outcome(Observation("."), done=True)


class Benchmark:
    def __init__(self, cluster: Cluster, scratch: Path) -> None:
        self.cluster, self._folders = cluster, (scratch / str(number) for number in itertools.count())
        self._locks = scratch / "locks"

    def start(self, sessions: int, turns: int, steps: int, *more: str, **keys: Any) -> Command:
        self.folder = next(self._folders)
        task = {"env": "benchmarks.mesh:Empty", "max_turns": turns, "max_concurrent": sessions, **keys}
        size = f"rollout={{n: {min(sessions, 8)}, groups: {max(sessions // 8, 1)}}}"
        settings = [*DRY, f"tasks.empty={json.dumps(task)}", size, f"run.steps={steps}", f"run.dir={self.folder}"]
        return self.cluster.train(*settings, *more, ROLLMESH_LOCK_DIR=str(self._locks))

    def run(self, *shape: Any, **keys: Any) -> list[dict[str, Any]]:
        """The rows of metrics, less the first, in which processes warm up."""
        with self.start(*shape, **keys) as command:
            assert command.status(limit=900) == 0, command.output
        return self.rows()[1:]

    def by_part(self, command: Command, measure: Callable[[psutil.Process], float]) -> Counter[str]:
        sums: Counter[str] = Counter()
        for process in {*command.family(), *self.cluster.processes()}:
            with contextlib.suppress(psutil.Error):
                title = " ".join(process.cmdline())
                sums[next((part for part, mark in _PARTS.items() if mark in title), "Ray's own")] += measure(process)
        return sums

    def rows(self) -> list[dict[str, Any]]:
        return read_lines(self.folder / "metrics.jsonl")

    def spans(self) -> list[list[dict[str, Any]]]:
        paths = sorted((self.folder / "episodes").glob("train-*.jsonl"))[1:]
        return [episode["spans"] for path in paths for episode in read_lines(path)]


def rate(rows: list[dict[str, Any]]) -> float:
    """Turns a second, where all of a training step's time counts: storing the episodes too."""
    turns = sum(row["rollout/episodes"] * row["rollout/episode_length"] for row in rows)
    return turns / sum(row["time/step"] for row in rows)


def throughput(benchmark: Benchmark) -> Iterator[str]:
    rates, costs = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for _, collectors in itertools.product(range(RUNS), (1, 2)):
        with benchmark.start(256, 20, 6, f"cluster.collectors={collectors}") as command:
            command.wait_to_say("step 1/")
            cpu = benchmark.by_part(command, _cpu_seconds)
            command.wait_to_say("step 5/")
            cpu = benchmark.by_part(command, _cpu_seconds) - cpu
            assert command.status() == 0, command.output
        rates[collectors].append(rate(benchmark.rows()[1:]) / 1000)
        for part, seconds in cpu.most_common():
            costs[collectors][part].append(1e6 * seconds / (4 * 256 * 20))
    for collectors, own in rates.items():
        yield f"256 sessions, {collectors} Collector(s): {spread(own)} thousand steps/s"
        yield "  CPU a step: " + ", ".join(f"{part} {spread(runs)} us" for part, runs in costs[collectors].items())
    # A batch ends with its slowest episode, so the next ones are started meanwhile, with the same 256 places.
    rows = benchmark.run(256, 20, 10, "rollout.max_staleness=4", config={"slow": 0.01, "seconds": 1})
    yield f"256 sessions, 1% of steps take 1 s: {rate(rows[:-4]):.0f} steps/s"


def episode_log(benchmark: Benchmark) -> Iterator[str]:
    """The host's speed drifts by more than the log costs, so steps with and without it take turns in one run."""
    for _ in range(3):
        rows = benchmark.run(256, 20, 13, "run.callbacks=[benchmarks.mesh:switch_log]")
        without, logged = rate(rows[0::2]), rate(rows[1::2])
        writing = float((benchmark.folder / "writing").read_text()) / sum(row["time/step"] for row in rows[1::2])
        yield f"{logged:.0f} steps/s with the log, {without:.0f} without; its thread computes {writing:.1%} of the time"


_APPEND = EpisodeLog.append
_NO_WRITE = Future[None]()
_NO_WRITE.set_result(None)
_writer_seconds: list[float] = []


def switch_log(step: int) -> None:
    """A callback, in the driver. Only odd steps are logged."""
    EpisodeLog.append = _APPEND if step % 2 == 0 else lambda *_: _NO_WRITE
    writer = next(thread for thread in threading.enumerate() if thread.name.startswith("episode-log"))
    _writer_seconds.append(time.clock_gettime(time.pthread_getcpuclockid(writer.ident)))
    folder = next(word for word in sys.argv if word.startswith("run.dir=")).removeprefix("run.dir=")
    Path(folder, "writing").write_text(str(_writer_seconds[-1] - _writer_seconds[0]))


def lone(benchmark: Benchmark) -> Iterator[str]:
    benchmark.run(2, 20, 6, max_concurrent=1)
    turns = [
        first["seconds"] + second["seconds"]
        for spans in benchmark.spans()
        for first, second in itertools.pairwise(spans)
        if first["name"] == "generating"
    ]
    yield f"a lone step: median {1000 * statistics.median(turns):.1f} ms, of {len(turns)}"


def scale(benchmark: Benchmark) -> Iterator[str]:
    base = rate(benchmark.run(104, 5, 11))
    yield f"104 sessions of 5 turns: {base:.0f} steps/s"
    yield f"10x the sessions: {base / rate(benchmark.run(1040, 5, 3)):.2f}x the time a step"
    yield f"10x the turns: {base / rate(benchmark.run(104, 50, 3)):.2f}x the time a step"


def soak(benchmark: Benchmark) -> Iterator[str]:
    memory = {}
    with benchmark.start(8, 2, 100_000, config={"pixels": 256}) as command:
        for step in 30, 100, 200, 300:
            command.wait_until(lambda: (benchmark.folder / "episodes" / f"train-{step + 1:06d}.jsonl").exists())  # noqa: B023
            memory[step] = benchmark.by_part(command, _megabytes)
        command.process.terminate()
        command.status()
    # From start to start, so that what the driver does between steps counts too.
    starts = [
        event["ts"] for event in read_lines(benchmark.folder / "traces" / "driver.jsonl") if event["name"] == "collect"
    ]
    yield f"10x the steps: {(starts[300] - starts[270]) / (starts[35] - starts[5]):.2f}x the time a step"
    yield "memory, with images: " + ", ".join(f"{mb.total():.0f} MB at step {step}" for step, mb in memory.items())
    yield "  growth: " + ", ".join(f"{part} {mb:.1f} MB" for part, mb in (memory[300] - memory[30]).most_common())


def lease(benchmark: Benchmark) -> Iterator[str]:
    benchmark.run(2, 4, 4, "rollout.max_staleness=1", machines=["benchmark"], config={"slow": 1, "seconds": 0.25})
    held = list(map(_held, benchmark.spans()))
    share = sum(end - start for start, end in held) / (max(held)[1] - min(held)[0])
    yield f"one machine, staleness 1, episodes of 1 s: leased {share:.1%} of the time"


def stragglers(benchmark: Benchmark) -> Iterator[str]:
    """At staleness 2, three batches may be under way, and none can end in under 60 s."""
    steps = 10
    for machines in 2, 4, 8:
        with tempfile.TemporaryDirectory() as folder:
            task = {"env": "benchmarks.mesh:Straggles", "config": {"folder": folder}}
            benchmark.run(32, 1, steps, "rollout.max_staleness=2", machines=list(map(str, range(machines))), **task)
        batches = [read_lines(path) for path in sorted((benchmark.folder / "episodes").glob("train-*.jsonl"))]
        held = [[_held(episode["spans"]) for episode in batch] for batch in batches]
        # From the first step to the last one that another batch could start at.
        first, last = (max(end for batch in held[:step] for _, end in batch) for step in (1, steps - 3))
        busy = sum(max(min(end, last) - max(start, first), 0) for batch in held for start, end in batch)
        use, limit = busy / (last - first) / machines, min(1, 3 * (60 + 31) / 60 / machines)
        yield f"{machines} machines: in use {use:.0%} of the time, which is {use / limit:.0%} of the limit"


def _held(spans: list[dict[str, Any]]) -> tuple[float, float]:
    return spans[1]["start"], spans[-1]["start"] + spans[-1]["seconds"]


def _megabytes(process: psutil.Process) -> float:
    """Its proportional share, so that Ray's object store counts once."""
    return process.memory_full_info().pss / 1e6


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def main() -> None:
    rows = {row.__name__: row for row in (throughput, episode_log, lone, scale, soak, lease, stragglers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(rows)}; all by default")
    chosen, out = parser.parse_args().rows or list(rows), sys.stdout
    if unknown := set(chosen) - set(rows):
        parser.error(f"no such row: {min(unknown)}")
    with (
        contextlib.redirect_stdout(io.StringIO()),  # commands print as they end
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        Cluster().started() as cluster,
    ):
        benchmark = Benchmark(cluster, Path(scratch))
        for line in itertools.chain.from_iterable(rows[name](benchmark) for name in chosen):
            print(line, file=out, flush=True)


if __name__ == "__main__":
    main()
