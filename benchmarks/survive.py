"""Breaks every part of one real training job, over a hundred times, and then audits what the job recorded.

Run it from the checkout's root, as `python -m benchmarks.survive [KEY=VALUE]...`. It exits with 1 if a check fails.
It needs `unshare` and `ip`: its disk is a small tmpfs, its network is loopback, and it sees only its own processes.
"""

import argparse
import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.fault_injectors import FATAL, LIGHT, SETTLE, SLOW, FaultInjector, Round
from benchmarks.report import add_time_limit, enclose, reported, say
from benchmarks.testbed import Testbed
from rollmesh.config import load_config
from rollmesh.rollout.schedule import Schedule
from rollmesh.store.files import read_lines
from tests.support.audit import TURNS, Audit
from tests.support.commands import Command, summary_of
from tests.support.machine import interleavings
from tests.support.models import make_model
from tests.support.repeats import last_checkpoint, not_resumed, saving

STOP_SECONDS = 120
"""Allowed for a run to stop, after a fault that it cannot survive."""


def draw(count: int, each: int, chance: random.Random) -> list[Round]:
    """Every kind `each` times, and light ones up to `count`. The last round is fatal, so its resume can finish.

    A restart is dear, so a fatal kind comes alone once, and after that together with another.
    """
    paired = chance.sample(list(FATAL), len(FATAL)) * (each - 1)
    fatal = [(one,) for one in FATAL] + [tuple(paired[at : at + 2]) for at in range(0, len(paired), 2)]
    survivable = [*SLOW, *LIGHT] * each
    survivable += chance.choices(LIGHT, k=max(0, count - len(survivable) - each * len(FATAL)))
    last = fatal.pop(chance.randrange(len(fatal)))
    rounds = fatal + [(one,) for one in survivable]
    return [*chance.sample(rounds, len(rounds)), last]


class Job:
    """One run, and the commands that it takes to finish it."""

    def __init__(self, bed: Testbed, model: str, options: argparse.Namespace) -> None:
        self._bed, self.folder, self._lives = bed, bed.disk / "run", itertools.count(1)
        timeouts = {"reset": 2, "step": 2, "finish": 2, "silence": 3}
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
        self.owner, self.saved = f"life{next(self._lives)}", last_checkpoint(self.folder)
        return self._bed.cluster.train(*self.settings, OWNER=self.owner)

    def in_phase(self, phase: str, command: Command) -> bool:
        """A step's episodes are stored just before its update, and its row of metrics just after publishing."""
        updating = (self.folder / "episodes" / f"train-{self.step + 1:06d}.jsonl").exists
        return "\nstep " in command.output and (saving(self.folder) if phase == "save" else updating())

    def unclean_stop(self, command: Command, faults: Round) -> Iterator[str]:
        try:
            status = command.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            command.process.kill()
            yield f"the run had not stopped after {STOP_SECONDS} s"
            return
        yield from not_resumed(command.output, self.saved)
        _, said, message = command.output.rpartition("rollmesh: ")
        if status != 1 or "Traceback" in command.output or not (said and any(FATAL[one] in message for one in faults)):
            yield f"status {status}, and no plain word of the cause: {message[-300:]}"
        if "fill disk" not in faults and summary_of(self.folder)["status"] != "failed":
            yield "summary.json does not say that the run failed"


class Campaign:
    """Its methods yield violations. `seconds` has each round's time to the next step, or to the stop."""

    def __init__(self, bed: Testbed, job: Job, chance: random.Random) -> None:
        self._bed, self._job, self._chance, self._injector = bed, job, chance, FaultInjector(bed, chance)
        self.seconds: dict[Round, list[float]] = defaultdict(list)
        self.hits: Counter[str] = Counter()

    def play(self, rounds: list[Round], phases: Iterator[str], deadline: float) -> Iterator[str]:
        job, command = self._job, None
        with ExitStack() as commands:
            for number, (faults, following) in enumerate(itertools.zip_longest(rounds, rounds[1:], fillvalue=()), 1):
                command, name = command or commands.enter_context(job.start()), " + ".join(faults)
                if (phase := next(phases) if set(faults) <= set(FATAL) else "request") == "request":
                    struck = self._injector.strike(faults, command, job.owner)
                else:
                    name += f", in the {phase}"
                    struck = self._injector.interrupt(faults, command, partial(job.in_phase, phase, command))
                self.hits.update(faults)
                # Half of the light faults get no time to heal, so that the next lands on their retries.
                hurried = {*faults, *following} <= set(LIGHT) and self._chance.random() < 0.5
                if fatal := any(one in FATAL for one in faults):
                    yield from (f"{name}: {one}" for one in job.unclean_stop(command, faults))
                elif not hurried:
                    _await_step(command)
                if not hurried:
                    self.seconds[faults].append(time.monotonic() - struck)
                say(
                    f"{number:3}  step {job.step:3}  {name:38}"
                    + ("" if hurried else f"{self.seconds[faults][-1]:5.1f} s")
                )
                if fatal:
                    command = None
                    self._injector.repair()
                    yield from (f"{name}: {one} was left" for one in self._bed.leftovers())
                if time.monotonic() > deadline:
                    break
            if command:
                command.process.terminate()
                command.status()
            job.settings.append(f"run.steps={job.step + 3}")
            command = commands.enter_context(job.start())
            if command.status() or summary_of(job.folder)["status"] != "finished":
                yield f"the run did not finish: {command.output[-300:]}"
            yield from not_resumed(command.output, job.saved)
            say("\nthe engine was " + command.output.partition("Policy ready: ")[2].partition("\n")[0])
        yield from (f"at the end, {one} was left" for one in self._bed.leftovers())

    def audit(self) -> Iterator[str]:
        servers = self._bed.servers
        logs = {task: [work for server in own for work in server.log] for task, own in servers.items()}
        schedule = Schedule(load_config([], self._job.settings), dict.fromkeys(logs))
        audit = Audit(self._job.folder, schedule, logs, self._injector.struck)
        yield from itertools.chain(audit.unaccounted(), audit.scored_faults(), audit.litter())
        if shared := sum(interleavings(server.log) for server in servers["desk"]):
            yield f"{shared} episode(s) shared a machine"


def run(folder: Path, bed: Testbed, options: argparse.Namespace) -> int:
    """Returns the number of violations."""
    job, chance = Job(bed, make_model(folder / "model"), options), random.Random(options.seed)
    rounds = [tuple(faults) for faults in options.round or draw(options.faults, options.each, chance)]
    campaign, found = Campaign(bed, job, chance), 0
    playing = campaign.play(rounds, itertools.cycle(options.during), options.deadline)
    for found, violation in enumerate(itertools.chain(playing, campaign.audit()), 1):
        say(f"VIOLATION {found}: {violation}")
    counts, summary = campaign.hits, summary_of(job.folder)
    say(f"{counts.total()} faults hit, {found} violation(s)")
    say("summary.json: " + ", ".join(f"{summary[key]} {key}" for key in ("steps", "episodes", "faults", "dropped")))
    for fault, count in sorted(counts.items()):
        own = [one for faults, seconds in campaign.seconds.items() if fault in faults for one in seconds]
        figures = f"median {statistics.median(own):4.1f} s, longest {max(own):4.1f} s" if own else "not waited for"
        say(f"{fault:18} {count:3} times; to the {'stop' if fault in FATAL else 'next step'}: {figures}")
    return found


def _await_step(command: Command) -> None:
    steps = command.output.count("\nstep ")
    command.wait_until(lambda: command.output.count("\nstep ") > steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for the job")
    parser.add_argument("--faults", type=int, default=105)
    parser.add_argument("--each", type=int, default=3, choices=range(1, 100), metavar="N", help="the fewest of a kind")
    parser.add_argument(
        "--round", action="append", nargs="+", choices=[*FATAL, *SLOW, *LIGHT], help="in place of a draw"
    )
    phases = ["request", "update", "save"]
    parser.add_argument("--during", nargs="+", choices=phases, default=phases[:1], help="fatal rounds take turns")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settle", type=float, default=SETTLE, help="0 is a control: machines are then shared")
    add_time_limit(parser)
    options = parser.parse_args()
    enclose("benchmarks.survive")
    with reported("survive-") as folder, Testbed.started(folder) as bed:
        try:
            found = run(folder, bed, options)
        finally:
            shutil.copytree(bed.disk, folder / "kept", ignore=shutil.ignore_patterns("ballast"))
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
