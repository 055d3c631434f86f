"""Plays episodes for the conformance checks: through the guard that training uses, but with a closer look."""

import asyncio
import hashlib
import inspect
import itertools
import math
import numbers
import os
import time
import traceback
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rollmesh import types
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.doctor.child import Parent, Stage
from rollmesh.errors import EnvTimeout, Fault
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.host_lock import HostLock, MachineBusy
from rollmesh.harness.registry import find_env, size_of, with_turn_limit
from rollmesh.harness.stopwatch import Stopwatch
from rollmesh.harness.tagged_actions import Agent
from rollmesh.types import Observation, Outcome, ResetResult

HANG_REMEDY = "Give each wait a deadline, and never exit the process. If it is only slow, raise the task's `timeouts`."
_TURNS = 4
_TICK_SECONDS = 0.01
_KEPT_CHARACTERS = 2000
_UNCOMPARED = "observation", "info", "seconds", "reset_seconds"

Transcript = dict[str, str]
"""All that the model or the learner would see of an episode, under labels such as "the reward of step 2"."""


class Defect(Exception):
    """What a check found. Without a remedy of its own, it gets the check's."""

    def __init__(self, detail: str, remedy: str = "") -> None:
        super().__init__(detail)
        self.remedy = remedy


class NoMachine(Defect):
    """No further check can run."""


@dataclass(frozen=True)
class Subject:
    """`replies` are whole ones to play with, and `wait` is the seconds to wait for the machine."""

    name: str
    task: Task
    machine: Machine | None
    replies: tuple[str, ...]
    wait: float
    import_path: tuple[str, ...] = ()


@dataclass
class Played:
    """`stalls` has the longest time that each method kept the event loop waiting."""

    opening: ResetResult
    steps: list[Outcome] = field(default_factory=list)
    final: Outcome | None = None
    stalls: dict[str, float] = field(default_factory=dict)

    @property
    def outcomes(self) -> list[Outcome]:
        return [*self.steps, self.final] if self.final else self.steps

    def transcript(self, images: bool = True) -> Transcript:
        """`info` is left out, since it may hold times and ids."""
        parts = {"reset": vars(self.opening), **{f"step {n}": vars(step) for n, step in enumerate(self.steps, 1)}}
        seen: Transcript = {}
        for call, fields in (parts | {"finish": vars(self.final or Outcome(Observation("")))}).items():
            shown = fields["observation"]
            values = vars(shown) | fields | {"images": [image.digest for image in shown.images if images]}
            seen |= {f"`{key}` of {call}": _short(values[key]) for key in values if key not in _UNCOMPARED}
        return seen


class CheckRunner:
    """`fenced` says that a fault has left the machine leased, as it must stay until this process has gone."""

    def __init__(self, parent: Parent, subject: Subject) -> None:
        self.parent, self.subject, self.machine = parent, subject, subject.machine
        self.what, self.fenced = subject.name, False
        self.least_limit = 0.0
        """A process has one alarm, so episodes that run together share the longest deadline."""

    @cached_property
    def task(self) -> Task:
        return with_turn_limit(self.subject.name, self.subject.task)

    @cached_property
    def size(self) -> int | None:
        return size_of(self.subject.name, self.subject.task)

    @property
    def seeds(self) -> range:
        """Few on a machine, where an episode may take minutes."""
        most = 2 if self.machine else 6
        return range(min(self.size or most, most))

    @property
    def layered(self) -> bool:
        return issubclass(find_env(self.task.env), Agent)

    def begin(self, limit: float, doing: str = "") -> None:
        what = f"{self.what}: {doing}" if doing else self.what
        self.parent.begin(Stage(what, max(limit, self.least_limit), HANG_REMEDY))

    async def play(self, seed: int, said: Sequence[str] | None = None, as_answers: bool = True) -> Played:
        """An episode of the user's replies. Or else `said` is what the model samples at each turn."""
        async with self.environment() as env:
            played = Played(await env.reset(seed), stalls=env.stalls)
            if said is None and (given := self.subject.replies):
                replies = list(itertools.islice(itertools.cycle(given), max(len(given), _TURNS)))
            else:
                texts = ["WAIT"] * _TURNS if said is None else said
                replies = [self._reply(played.opening, text, as_answers) for text in texts]
            for reply in replies[: self.task.max_turns]:
                await asyncio.sleep(0)  # where a run waits for the model, and other episodes go on
                played.steps.append(await env.step(reply))
                if played.steps[-1].done:
                    break
            played.final = await env.finish()
        if played.opening.scores_groups:  # for its faults alone: the scores compare episodes, and say nothing of one
            episode = types.Transcript(tuple(map(types.Turn, replies, played.steps)), played.final)
            async with self.environment() as env:
                await env.score_group(seed, [episode, episode])
        return played

    @asynccontextmanager
    async def environment(self) -> AsyncIterator["Watched"]:
        """One instance, under a lease of its own, so that jobs on the same machine get their turns."""
        env = Watched(self)
        lock = await self._lease(env, self.machine) if self.machine else None
        try:
            yield env
            await env.close()
        finally:
            with suppress(Defect):  # the first fault is the one to report
                await env.close()
            if lock and env.answered:
                lock.release(clean=True)
                self.fenced = False

    async def _lease(self, env: "Watched", machine: Machine) -> HostLock:
        lock, wait = HostLock(machine, self.task.timeouts.silence), self.subject.wait
        self.begin(wait + 1, "lease")
        try:
            dirty = await asyncio.wait_for(lock.acquire(uuid.uuid4().hex, wait), wait + 0.5)
        except (MachineBusy, TimeoutError):
            why = f"machine {machine.name} was held, or resting after a fault, for more than {wait:g} s"
            raise NoMachine(why, "Raise --wait, or try later. `rollmesh doctor` shows who holds it.") from None
        self.fenced = True
        try:
            if dirty:
                await env.probe()
        except (Defect, Fault) as error:
            raise NoMachine(str(error), "The machine is unfit after an unclean lease: bring it back up.") from None
        return lock

    def _reply(self, opening: ResetResult, text: str, as_answer: bool) -> str:
        if self.layered and as_answer:  # or the agent layer would let none of it through
            return f"{'<think>.</think>' * opening.reply_prefix.startswith('<think>')}<answer>{text}</answer>"
        return (self.task.reply_prefix or opening.reply_prefix) + text + self.task.reply_suffix


class Watched(GuardedEnv):
    """Raises `Defect` for a fault, and also for values that the guard would quietly convert into something else."""

    def __init__(self, runner: CheckRunner) -> None:
        super().__init__(runner.task, runner.machine)
        self.stalls: dict[str, float] = {}
        self._runner = runner

    async def construct(self) -> None:
        """The instance as it is when `reset` fails at once."""
        self._env = await self._call("reset", self.task.timeouts.reset, lambda: find_env(self.task.env)(self._config))

    async def _checked(self, value: Any) -> Outcome:
        if isinstance(value, Outcome):
            _inspect(value)
        return await super()._checked(value)

    async def _call(self, phase: str, limit: float, call: Callable[[], Any], watch: Stopwatch | None = None) -> Any:
        self._runner.begin(limit, phase)
        ticks = [time.monotonic()]

        async def tick() -> None:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                ticks.append(time.monotonic())

        ticking = asyncio.create_task(tick())
        try:
            return await super()._call(phase, limit, call, watch)
        except EnvTimeout as fault:
            raise Defect(str(fault), HANG_REMEDY) from None
        except Fault as fault:
            if isinstance(cause := fault.__context__, Defect):
                raise Defect(f"{phase} gave {cause}", cause.remedy) from None
            raise Defect(f"{fault}{self._where(cause)}") from None
        finally:
            ticking.cancel()
            stall = max(later - sooner for sooner, later in itertools.pairwise([*ticks, time.monotonic()]))
            self.stalls[phase] = max(stall, self.stalls.get(phase, 0))

    def _where(self, error: BaseException | None) -> str:
        """The last line of the environment's own module that the error passed."""
        found = find_env(self.task.env)
        module = inspect.getmodule(getattr(found, "inner", None) or getattr(found, "wrapped", found))
        frames = traceback.extract_tb(error.__traceback__) if error else []
        own = [frame for frame in frames if frame.filename == getattr(module, "__file__", None)]
        return f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""


def _inspect(outcome: Outcome) -> None:
    if not (isinstance(outcome.reward, numbers.Number | np.bool_) and math.isfinite(outcome.reward)):
        remedy = "Give a finite float; look for a division by zero. Where scoring itself fails, raise EnvFault."
        raise Defect(f"the reward {outcome.reward!r:.80}", remedy)
    for flag in ("done", "success", "valid"):
        if not (isinstance(value := getattr(outcome, flag), numbers.Integral | np.bool_) and value in (0, 1)):
            remedy = "Give True or False, by keyword: Outcome(observation, reward=0.0, done=False, success=False)."
            raise Defect(f"{flag}={value!r:.80}, which would count as {bool(value)}", remedy)
    if not isinstance(outcome.info, Mapping | None):
        raise Defect(f"info={outcome.info!r:.80}", "Give a dict of what JSON can hold.")


def _short(value: Any) -> str:
    if len(text := repr(value)) <= _KEPT_CHARACTERS:
        return text
    return f"{text[:_KEPT_CHARACTERS]}... (hash {hashlib.sha256(text.encode()).hexdigest()[:16]})"
