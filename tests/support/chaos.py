"""Two real training jobs share one machine while their parts are killed and frozen. The machine's log is the judge."""

import itertools
import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psutil

from tests.support.commands import DRY, Cluster, Command, ray_scratch
from tests.support.machine import FakeMachine, interleavings
from tests.support.processes import running, titled, wait_for

SILENCE, SETTLE, STEP_TIMEOUT, SAMPLE_TIMEOUT = 2, 2, 1, 3
START_SECONDS = 5
"""Allowed for starting a Session or a lock, and for the probe and one episode."""
BOUND = SILENCE + SETTLE + START_SECONDS
RETURN_SECONDS = 90
"""Allowed for a job to score again after a fault, if need be with a new driver."""
CALM_EPISODES = 20

JOBS = "one", "two"
_TITLES = {"session": "Session", "proxy": ":EnvProxy", "policy": ":Policy", "collector": "Collector"}
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}

LOCK_FAULTS = ["kill lock", "freeze lock"]
JOB_FAULTS = [
    *(f"{action} {part}" for action in _SIGNALS for part in ("session", "proxy", "driver")),
    *("freeze collector", "freeze policy", "freeze before sending", "late request"),
]
VISITOR_FAULTS = [f"{action} {visitor}" for action in ("run", *_SIGNALS) for visitor in ("play", "doctor")]
PRIVATE_FAULTS = ["freeze cluster", "freeze terminal"]


@dataclass(frozen=True)
class Round:
    """`outage`: the longest time between two scored episodes. `returned`: until both jobs had scored again."""

    faults: tuple[str, ...]
    outage: float
    returned: float

    @property
    def bound(self):
        return BOUND * len(self.faults)


class Chaos:
    """With `cluster` both jobs join it; without, each starts a private one. Unless `locked`, they share no lock."""

    def __init__(self, folder, machine, cluster, stack, seed, locked, settle):
        self.machine, self.rounds, self.random = machine, [], random.Random(seed)
        self._folder, self._cluster, self._stack, self._locked, self._settle = folder, cluster, stack, locked, settle
        self._variables = {
            "RAY_ADDRESS": cluster.address if cluster else "local",
            "RAY_TMPDIR": stack.enter_context(ray_scratch()),
            "ROLLMESH_LOCK_DIR": str(folder / "locks"),
        }
        self._commands, self._frozen, self._seen = {}, [], set()

    @classmethod
    @contextmanager
    def started(cls, folder, private=False, seed=0, locked=True, settle=SETTLE):
        with ExitStack() as stack:
            machine = stack.enter_context(FakeMachine.started(step_seconds=0.02))
            cluster = None if private else stack.enter_context(Cluster().started())
            chaos = cls(folder, machine, cluster, stack, seed, locked, settle)
            stack.callback(chaos._end_strays)
            chaos._await_jobs()
            yield chaos
            chaos._stop()

    def draw(self, faults):
        """Each fault once, in random order. Every third comes with a crash of the lock."""
        for fault in self.random.sample(faults, len(faults)):
            paired = fault not in LOCK_FAULTS and self.random.random() < 1 / 3
            yield (fault, self.random.choice(LOCK_FAULTS)) if paired else (fault,)

    def play(self, faults, aimed=True, brief=False):
        """One round. `aimed` strikes the holder during a step, not a job at any moment. `brief` thaws early."""
        since = self.machine.scored()[-1].start
        for index, fault in enumerate(faults):
            time.sleep(self.random.uniform(0, SILENCE + SETTLE if index else 0.2))
            self._strike(fault, self.random.choice(JOBS), aimed and not index)
        if brief:
            time.sleep(self.random.uniform(0, SILENCE + SETTLE))
        else:  # what is frozen stays so, until the machine has moved on without it
            wait_for(partial(self.machine.scored, time.monotonic() + SILENCE), 4 * BOUND)
        self._thaw()
        thawed = time.monotonic()
        self._await_jobs()
        ends = [session.end for session in self.machine.scored(since - 1e-6)]
        outage = max(later - earlier for earlier, later in itertools.pairwise(ends))
        self.rounds.append(Round(tuple(faults), outage, time.monotonic() - thawed))
        return self.rounds[-1]

    def calm(self):
        """Each job's share of the next episodes, with no fault."""
        since = time.monotonic()
        wait_for(lambda: len(self.machine.scored(since)) >= CALM_EPISODES, 60)
        return Counter(session.owner for session in self.machine.scored(since)[:CALM_EPISODES])

    def violations(self):
        shares = self.calm()
        found = [f"{count} interleaved episode(s)"] if (count := interleavings(self.machine.log)) else []
        found += [f"{one.outage:.1f} s idle after {one.faults}" for one in self.rounds if one.outage > one.bound]
        return found + [f"job {job} starves: {shares}" for job in JOBS if shares[job] < CALM_EPISODES / 3]

    def _strike(self, fault, job, aimed):
        action, _, part = fault.partition(" ")
        if fault == "late request":
            self.machine.trap("step", job, lambda _: time.sleep(SETTLE))()
        elif fault == "freeze before sending":
            pid = self.machine.trap("step", job, lambda _: "freeze")().pid
            self._frozen += [process for process in self._processes() if process.pid == pid]
        elif part in ("play", "doctor"):
            self._visit(part, action)
        elif aimed:
            victims = wait_for(lambda: self._find(part, job), 60)
            self.machine.trap("step", job, lambda _: self._signal(victims, action))()
        else:
            self._signal(wait_for(lambda: self._find(part, job), 60), action)

    def _visit(self, visitor, action):
        def strike(_):
            if action != "run":
                self._signal(self._commands[visitor].family(), action)

        sprung = self.machine.trap("reset", visitor, strike)
        command = self._start(visitor, visitor)
        sprung()
        if action == "run":
            assert command.status() == 0 and "skip" not in command.output, command.output
            if visitor == "doctor" and self._cluster:
                assert "in the cluster" in command.output, command.output  # its holder, its queue or both

    def _find(self, part, job):
        driver = self._commands[job].process.pid
        processes = self._processes() if self._cluster else running(self._commands[job].family())
        if part == "lock":
            return titled(processes, "MachineLock")
        if part == "cluster":
            return processes
        if part in ("driver", "terminal"):  # Ctrl-Z stops the driver's process group
            return [one for one in processes if driver == (one.pid if part == "driver" else _group(one))]
        return [one for one in titled(processes, _TITLES[part]) if _writes_to(one, self._folder / job)]

    def _signal(self, victims, action):
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(_SIGNALS[action])
        self._frozen += victims

    def _thaw(self):
        while self._frozen:
            with suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def _processes(self):
        """The descendants of the commands that were started here."""
        roots = [command.family() for command in self._commands.values() if command.process.poll() is None]
        found = running(itertools.chain(*roots, self._cluster.processes() if self._cluster else ()))
        self._seen.update(found)
        return found

    def _start(self, owner, command, *arguments):
        task = {
            "env": "tests.support.machine:Driven",
            "config": {"port": self.machine.port},
            "max_turns": 2,
            "machines": [{"name": "vm" if self._locked else f"vm-{owner}", "settle": self._settle}],
            "timeouts": {"silence": SILENCE, "step": STEP_TIMEOUT},
        }
        settings = [*DRY, f"tasks.desk={json.dumps(task)}", f"run.dir={self._folder / owner}", *arguments]
        started = Command("rollmesh", command, *settings, OWNER=owner, **self._variables)
        self._commands[owner] = self._stack.enter_context(started)
        return started

    def _await_jobs(self):
        """Start each job whose driver is not running, and wait until both have scored an episode."""
        since = time.monotonic()
        settings = "run.steps=1000000", "rollout={n: 8, groups: 2}", f"faults.sample_timeout={SAMPLE_TIMEOUT}"

        def back():
            for job in JOBS:
                if job not in self._commands or self._commands[job].process.poll() == -signal.SIGKILL:
                    self._start(job, "train", *settings)
                assert self._commands[job].process.poll() in (None, -signal.SIGKILL), f"job {job} ended by itself"
            started = all("Policy ready" in self._commands[job].output for job in JOBS)
            return started and all(self.machine.scored(since, job) for job in JOBS)

        wait_for(back, RETURN_SECONDS)
        self._processes()

    def _stop(self):
        """The jobs stop on request, and leave no process behind."""
        self._processes()
        for job in JOBS:
            self._commands[job].process.terminate()
        for command in self._commands.values():
            command.status()
        if self._cluster:
            self._cluster.wait_until_clean()
        else:
            wait_for(lambda: not running(self._seen), 90)

    def _end_strays(self):
        self._signal(running(self._seen), "kill")


def _group(process):
    with suppress(ProcessLookupError):
        return os.getpgid(process.pid)


def _writes_to(process, folder):
    """Each part of a run keeps its log open in the run's folder."""
    with suppress(psutil.NoSuchProcess):
        return any(file.path.startswith(f"{folder}/") for file in process.open_files())
