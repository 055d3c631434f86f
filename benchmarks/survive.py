"""Breaks every part of one real training job, over a hundred times, and then audits what the job recorded.

Run it from the checkout's root, as `python -m benchmarks.survive [KEY=VALUE]...`. It exits with 1 if a check fails.
It needs Linux's `unshare`: its disk is a small tmpfs, and the only processes that it can see are its own.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.harms import FATAL, LIGHT, SETTLE, SLOW, Harms
from benchmarks.report import reported, say
from benchmarks.testbed import Testbed
from rollmesh.config import load_config
from rollmesh.rollout.schedule import Schedule
from rollmesh.store.files import read_lines
from tests.support.audit import TURNS, Audit
from tests.support.commands import Command, summary_of
from tests.support.machine import interleavings
from tests.support.models import make_model

STOP_SECONDS = 90
"""Allowed for a run to stop, after a fault that it cannot survive."""
_ENCLOSED = "ROLLMESH_SURVIVE_ENCLOSED"


def draw(count: int, each: int, chance: random.Random) -> list[str]:
    """Every kind `each` times, and light ones up to `count`. The last is fatal, and its resume runs to the end."""
    faults = [*FATAL, *SLOW, *LIGHT] * each
    faults += chance.choices(LIGHT, k=max(0, count - len(faults)))
    chance.shuffle(faults)
    faults.append(faults.pop(max(index for index, fault in enumerate(faults) if fault in FATAL)))
    return faults


class Job:
    """One run, and the commands that it takes to finish it."""

    def __init__(self, bed: Testbed, model: str, options: argparse.Namespace) -> None:
        self._bed, self.folder, self._lives = bed, bed.disk / "run", itertools.count(1)
        timeouts = {"reset": 3, "step": 3, "finish": 3, "silence": 3}
        task = {"env": "tests.support.audit:Witnessed", "max_turns": TURNS, "timeouts": timeouts}
        machines = [
            {"name": f"vm-{index}", "settle": options.settle, "config": {"port": server.port}}
            for index, server in enumerate(bed.servers["desk"])
        ]
        self.settings = [
            f"tasks.desk={json.dumps(task | {'machines': machines})}",
            f"tasks.pool={json.dumps(task | {'config': {'port': bed.servers['pool'][0].port}})}",
            f"model.path={model}",
            "rollout={n: 2, groups: 2, max_tokens: 3}",
            "engine.cache_gib=0.05",
            "optim.lr=1e-3",
            "eval={every: 8, episodes: 2}",
            f"run={{dir: {self.folder}, steps: 1000000, save_every: 3, seed: {options.seed}}}",
            *options.settings,
        ]

    @property
    def step(self) -> int:
        rows = read_lines(self.folder / "metrics.jsonl")
        return rows[-1]["step"] if rows else 0

    def start(self) -> Command:
        self.owner = f"life{next(self._lives)}"
        return self._bed.cluster.train(*self.settings, OWNER=self.owner)

    def unclean_stop(self, command: Command, fault: str) -> Iterator[str]:
        try:
            status = command.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            command.process.kill()
            yield f"{fault}: the run had not stopped after {STOP_SECONDS} s"
            return
        message = command.output.rpartition("rollmesh: ")[2]
        if status != 1 or "Traceback" in command.output or FATAL[fault] not in message:
            yield f"{fault}: status {status}, and no plain word of {FATAL[fault]!r}: {message[-300:]}"
        if fault != "fill disk" and summary_of(self.folder)["status"] != "failed":
            yield f"{fault}: summary.json does not say that the run failed"


def violations(bed: Testbed, job: Job, options: argparse.Namespace) -> Iterator[str]:
    chance = random.Random(options.seed)
    faults = options.fault or draw(options.faults, options.each, chance)
    harms, seconds, command = Harms(bed, chance), defaultdict(list), None
    with ExitStack() as commands:
        for number, fault in enumerate(faults, 1):
            command = command or commands.enter_context(job.start())
            struck = harms.strike(fault, command, job.owner)
            # Half of the light faults get no time to heal, so that the next lands on their retries.
            waited = fault not in LIGHT or chance.random() < 0.5 or set(faults[number:][:1]) - set(LIGHT)
            if fault in FATAL:
                yield from job.unclean_stop(command, fault)
            elif waited:
                _await_step(command)
            if waited:
                seconds[fault].append(time.monotonic() - struck)
            say(f"{number:3}  step {job.step:3}  {fault:18}" + (f"{seconds[fault][-1]:5.1f} s" if waited else ""))
            if fault in FATAL:
                command = None
                harms.repair()
                yield from (f"{fault}: {one} was left" for one in bed.leftovers())
        if command:
            command.process.terminate()
            command.status()
        job.settings.append(f"run.steps={job.step + 3}")
        command = commands.enter_context(job.start())
        if command.status() or summary_of(job.folder)["status"] != "finished":
            yield f"the run did not finish: {command.output[-300:]}"
    yield from (f"at the end, {one} was left" for one in bed.leftovers())

    logs = {task: [work for server in own for work in server.log] for task, own in bed.servers.items()}
    schedule = Schedule(load_config([], job.settings), dict.fromkeys(logs))
    audit, summary = Audit(job.folder, schedule, logs, harms.struck), summary_of(job.folder)
    shared = sum(interleavings(server.log) for server in bed.servers["desk"])
    yield from itertools.chain(audit.unaccounted(), audit.scored_faults(), audit.litter())
    if shared:
        yield f"{shared} episode(s) shared a machine"
    say(f"\n{len(faults)} faults hit. " + command.output.partition("Policy ready: ")[2].partition("\n")[0])
    say(", ".join(f"{summary[key]} {key}" for key in ("steps", "episodes", "faults", "dropped")))
    for fault, own in sorted(seconds.items()):
        figures = f"median {statistics.median(own):4.1f} s, longest {max(own):4.1f} s"
        say(f"{fault:18} {faults.count(fault):3} times; to the {'stop' if fault in FATAL else 'next step'}: {figures}")


def _await_step(command: Command) -> None:
    steps = command.output.count("\nstep ")
    command.wait_until(lambda: command.output.count("\nstep ") > steps)


def enclose() -> None:
    """Start again in namespaces of its own. The shell there collects orphans, and all ends with it."""
    if not os.environ.get(_ENCLOSED):
        spaces = ["--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        spaces += ["--map-root-user"] if os.getuid() else []
        again = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "benchmarks.survive", *sys.argv[1:]]
        os.execvpe("unshare", ["unshare", *spaces, *again], os.environ | {_ENCLOSED: "1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for the job")
    parser.add_argument("--faults", type=int, default=105)
    parser.add_argument("--each", type=int, default=3, choices=range(1, 100), metavar="N", help="the fewest of a kind")
    parser.add_argument("--fault", action="append", choices=[*FATAL, *SLOW, *LIGHT], help="these alone, in order")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settle", type=float, default=SETTLE, help="0 is a control: machines are then shared")
    options = parser.parse_args()
    enclose()
    found = 0
    with reported("survive-") as folder, Testbed.started(folder) as bed:
        job = Job(bed, make_model(folder / "model"), options)
        try:
            for found, violation in enumerate(violations(bed, job, options), 1):
                say(f"VIOLATION {found}: {violation}")
        finally:
            shutil.copytree(bed.disk, folder / "kept", ignore=shutil.ignore_patterns("ballast"))
    sys.exit(f"{found} violation(s)" if found else None)


if __name__ == "__main__":
    main()
