"""Breaks every part of one real training command on two hosts, again and again, and audits what it recorded.

Run it from the checkout's root, as `python -m benchmarks.survive [KEY=VALUE]...`. It exits with 1 if a check fails.
It needs `unshare` and `ip`: its disk is a small tmpfs, its network is its own, and it sees only its own processes.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.fault_injectors import (
    IN_A_RECOVERY,
    LIGHT,
    OF_AN_EPISODE,
    OF_THE_LEARNER,
    SETTLE,
    SLOW,
    FaultInjector,
    Round,
)
from benchmarks.report import add_time_limit, enclose, reported, say
from benchmarks.testbed import Testbed
from rollmesh.config import load_config
from rollmesh.rollout.schedule import Schedule
from rollmesh.store.files import read_lines
from tests.support import hosts
from tests.support.audit import TURNS, Audit, LogWatcher
from tests.support.commands import Command, summary_of
from tests.support.machine import interleavings
from tests.support.models import make_model
from tests.support.repeats import saving

KINDS = [*LIGHT, *SLOW, *OF_THE_LEARNER]


def draw(count: int, each: int, chance: random.Random) -> list[Round]:
    """Every kind `each` times, as often again in a recovery where it can be, and light ones up to `count`."""
    rounds: list[Round] = [(fault,) for fault in KINDS * each]
    rounds += [(chance.choice(["kill Train worker", "kill node"]), second) for second in IN_A_RECOVERY * each]
    rounds += [(fault,) for fault in chance.choices(LIGHT, k=max(0, count - sum(map(len, rounds))))]
    return chance.sample(rounds, len(rounds))


def enough() -> bool:
    """The job's callback."""
    return os.path.exists(os.environ["ENOUGH"])


class Job:
    """One run, by one command."""

    def __init__(self, bed: Testbed, folder: Path, options: argparse.Namespace) -> None:
        self._bed, self.folder, self._enough = bed, bed.disk / "run", folder / "enough"
        timeouts = {"reset": 2, "step": 2, "finish": 2, "silence": 3}
        task = {"env": "tests.support.audit:Witnessed", "max_turns": TURNS, "timeouts": timeouts}
        machines = [
            {"name": f"vm-{index}", "settle": options.settle, "config": {"port": server.port}}
            for index, server in enumerate(bed.servers["desk"])
        ]
        self.settings = [
            f"tasks.desk={json.dumps(task | {'machines': machines})}",
            f"tasks.pool={json.dumps(task | {'config': {'port': bed.servers['pool'][0].port}})}",
            f"model.path={make_model(folder / 'model')}",
            "rollout={n: 2, groups: 2, max_tokens: 3}",
            "engine.cache_gib=0.05",
            "optim.lr=1e-3",
            "eval={every: 8, episodes: 2}",
            f"cluster.placement={options.placement}",
            "faults={patience: 30, learner_timeout: 40}",  # after which a frozen part counts as hung
            f"run={{dir: {self.folder}, steps: 1000000, save_every: 5, seed: {options.seed}}}",
            "run.callbacks=[benchmarks.survive:enough]",
            *options.settings,
        ]

    @property
    def step(self) -> int:
        rows = read_lines(self.folder / "metrics.jsonl")
        return rows[-1]["step"] if rows else 0

    def start(self) -> Command:
        return self._bed.cluster.train(*self.settings, OWNER="job", ENOUGH=str(self._enough))

    def ask_to_finish(self) -> None:
        self._enough.touch()

    def in_phase(self, phase: str) -> bool:
        """A step's episodes are stored just before its update, and its row of metrics just after publishing."""
        if phase == "save":
            return saving(self.folder)
        return (self.folder / "episodes" / f"train-{self.step + 1:06d}.jsonl").exists()


class Campaign:
    """Its methods yield violations. `seconds` has each round's time to the next step."""

    def __init__(self, bed: Testbed, job: Job, chance: random.Random, colocated: bool) -> None:
        self._bed, self._job, self._chance, self._injector = bed, job, chance, FaultInjector(bed, chance)
        self._cutting = {"kill Collector", "freeze Collector", *(OF_THE_LEARNER if colocated else ())}
        self._cut_off: list[tuple[float, float]] = []  # when attempts could end with no word to the run
        self._log = LogWatcher(job.folder)
        self.seconds: dict[Round, list[float]] = defaultdict(list)
        self.hits: Counter[str] = Counter()

    def play(self, rounds: list[Round], phases: Iterator[str], deadline: float) -> Iterator[str]:
        job, began = self._job, time.monotonic()
        with self._log.watching(), job.start() as command:
            _await_step(command)
            self.seconds[("cold start",)].append(time.monotonic() - began)
            for number, (faults, following) in enumerate(itertools.zip_longest(rounds, rounds[1:], fillvalue=()), 1):
                phase = next(phases) if faults[0] in OF_THE_LEARNER or "WeightStore" in faults[0] else "request"
                struck = self._inject(faults, phase, command)
                # Half of the lightest faults get no time to heal, so that the next lands on their retries.
                hurried = {*faults, *following} <= set(OF_AN_EPISODE) and self._chance.random() < 0.5
                if not hurried:
                    _await_step(command)
                    self.seconds[faults].append(time.monotonic() - struck)
                if self._cutting.intersection(faults):
                    self._cut_off.append((struck, time.monotonic()))
                name = ", then ".join(faults) + ("" if phase == "request" else f" (in the {phase})")
                took = "" if hurried else f"{self.seconds[faults][-1]:5.1f} s"
                say(f"{number:3}  step {job.step:3}  {name:56}{took}")
                if time.monotonic() > deadline:
                    break
            job.ask_to_finish()
            if command.status() or summary_of(job.folder)["status"] != "finished":
                yield f"the run did not finish: {command.output[-300:]}"
            say("\nthe engine was " + command.output.partition("Policy ready: ")[2].partition("\n")[0])
        yield from (f"at the end, {one} was left" for one in self._bed.leftovers())

    def audit(self) -> Iterator[str]:
        servers = self._bed.servers
        logs = {task: [work for server in own for work in server.log] for task, own in servers.items()}
        config = load_config([], [*self._job.settings, f"run.steps={self._job.step}"])
        audit = Audit(self._job.folder, Schedule(config, dict.fromkeys(logs)), logs, self._injector.struck)
        yield from audit.unaccounted(self._cut_off)
        yield from itertools.chain(audit.scored_faults(), audit.played_again(self._log.seen), audit.litter())
        if shared := sum(interleavings(server.log) for server in servers["desk"]):
            yield f"{shared} episode(s) shared a machine"
        unrecorded = audit.unrecorded(self._log.seen)
        hit = len(unrecorded & self._injector.struck)
        say(f"{len(unrecorded)} ended unrecorded, of which a fault had hit {hit}; {len(self._log.seen)} were logged")

    def _inject(self, faults: Round, phase: str, command: Command) -> float:
        first, *later = faults
        if phase == "request":
            struck = self._injector.strike(first, command, "job")
        else:
            struck = self._injector.interrupt(first, command, partial(self._job.in_phase, phase))
        for fault in later:
            time.sleep(self._chance.uniform(2, 12))
            self._injector.now(fault)
        self.hits.update(faults)
        return struck


def run(folder: Path, bed: Testbed, options: argparse.Namespace) -> int:
    """Returns the number of violations."""
    job, chance = Job(bed, folder, options), random.Random(options.seed)
    rounds = [tuple(faults) for faults in options.round or draw(options.faults, options.each, chance)]
    campaign, found = Campaign(bed, job, chance, options.placement == "colocated"), 0
    playing = campaign.play(rounds, itertools.cycle(options.during), options.deadline)
    for found, violation in enumerate(itertools.chain(playing, campaign.audit()), 1):
        say(f"VIOLATION {found}: {violation}")
    summary = summary_of(job.folder)
    say(f"{campaign.hits.total()} faults hit, {found} violation(s)")
    counts = "steps", "episodes", "faults", "dropped", "restarts"
    say("summary.json: " + ", ".join(f"{summary[key]} {key}" for key in counts))
    for faults, own in sorted(campaign.seconds.items()):
        figures = f"median {statistics.median(own):5.1f} s, longest {max(own):5.1f} s"
        say(f"{', then '.join(faults):42} {len(own):3} timed; to the next step: {figures}")
    return found


def _await_step(command: Command) -> None:
    steps = command.output.count("\nstep ")
    command.wait_until(lambda: command.output.count("\nstep ") > steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for the job")
    parser.add_argument("--placement", choices=["apart", "colocated"], default="apart")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--each", type=int, default=1, choices=range(1, 100), metavar="N", help="the fewest of a kind")
    parser.add_argument("--round", action="append", nargs="+", choices=KINDS, help="in place of a draw")
    phases = ["request", "update", "save"]
    parser.add_argument("--during", nargs="+", choices=phases, default=phases, help="faults of training take turns")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settle", type=float, default=SETTLE, help="0 is a control: machines are then shared")
    add_time_limit(parser)
    options = parser.parse_args()
    os.environ.update(hosts.VARIABLES)
    enclose("benchmarks.survive")
    with reported("survive-") as folder, Testbed.started(folder) as bed:
        try:
            found = run(folder, bed, options)
        finally:
            shutil.copytree(bed.disk, folder / "kept", ignore=shutil.ignore_patterns("ballast"))
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
