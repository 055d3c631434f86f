"""Lets a person, or a program that speaks JSON lines, play one episode. It needs neither Ray nor a model."""

import json
import os
import sys
import threading
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TextIO

from rollmesh.config import Config, Task, load_config
from rollmesh.config.explain import nearest
from rollmesh.config.schema import Machine, ModelConfig
from rollmesh.errors import Fault, InputError
from rollmesh.harness.guard import GuardedEnv, time_limit
from rollmesh.harness.host_lock import HostLock
from rollmesh.harness.registry import find_env, machines_of, reads_calls, size_of, with_turn_limit
from rollmesh.models.chat_template import template_to_imitate
from rollmesh.replies.reader import Reader
from rollmesh.rollout.template import ChatTemplate
from rollmesh.store.episodes import outcome_record
from rollmesh.types import Episode, Outcome, Stop, Transcript, Turn
from rollmesh.utils.console import printable
from rollmesh.utils.parsing import parse_json
from rollmesh.utils.shutdown import in_thread
from rollmesh.web.openai.tools import introduce

_OVERRUN_SECONDS = 2


class Player:
    def __init__(self, replies: TextIO, out: TextIO, as_json: bool) -> None:
        self._replies, self._out, self._json = replies, out, as_json

    async def reply(self) -> str | None:
        """The next reply, whole: the task's reply prefix is not added. None at the end of the input."""
        self.tell("> ", end="")
        while line := await in_thread(self._replies.readline):
            if not self._json:
                return line.rstrip("\r\n")
            if line := line.strip().removeprefix("\ufeff"):
                try:
                    if isinstance(reply := parse_json(line), str):
                        return reply
                except ValueError:
                    pass
                raise InputError(f'--json takes one JSON string a line, such as "north"; got {line[:60]}')
        return None

    def show(self, outcome: Outcome) -> None:
        if self._json:
            print(json.dumps(outcome_record(outcome)), file=self._out, flush=True)
        notes = [f"reward {outcome.reward:g}"] * bool(outcome.reward) + ["invalid action"] * (not outcome.valid)
        for message in outcome.observation.earlier:
            self.tell(f"{message.role}: {message.text}")
        self.tell(outcome.observation.text + (f"  [{', '.join(notes)}]" if notes else ""))

    def tell(self, text: str, end: str = "\n") -> None:
        if not self._json:
            print(printable(text), end=end, file=self._out, flush=True)


def choose_task(config: Config, name: str | None) -> tuple[str, Task]:
    """The built-in tasks can be played beside any config."""
    tasks = load_config().tasks | config.tasks
    name = name or next((entry.task for entry in config.data.train), next(iter(tasks)))
    if name not in tasks:
        raise InputError(f"--task: no task is named {name!r}{nearest(name, tasks)}")
    return name, tasks[name]


async def play(name: str, task: Task, seed: int, player: Player, model: ModelConfig | None = None) -> Episode:
    """On a task with machines, this takes the first, under the lock that runs on this host respect.

    Tool calls are read as they would be from `model`.
    """
    size = size_of(name, task)
    if size is not None and not 0 <= seed < size:
        raise InputError(f"--seed: task {name} has rows 0 to {size - 1}")
    task, machine = with_turn_limit(name, task), next(iter(machines_of(name, task)), None)
    limits, reader = task.timeouts, _reader(name, task, model)
    async with _environment(task, machine) as env:
        opening = await _watched(env.reset(seed), "reset", time_limit(task, machine, "reset"))
        if opening.system_prompt:
            player.tell(opening.system_prompt)
        if opening.introduces_tools and opening.tools:
            player.tell(introduce(opening.tools, reader.example))
        outcome, turns = Outcome(opening.observation), []
        player.show(outcome)
        for _ in range(task.max_turns):
            if outcome.done or (reply := await player.reply()) is None:
                break
            reply = reader.reply(reply)
            outcome = await _watched(env.step(reply), "step", limits.step)
            turns.append(Turn(reply, outcome))
            player.show(outcome)
        final = await _watched(env.finish(), "finish", limits.finish)
    if opening.scores_groups:  # as a group of one
        async with _environment(task, machine) as env:
            scoring = env.score_group(seed, [Transcript(tuple(turns), final)])
            if not (final := (await _watched(scoring, "score_group", limits.finish))[0]):
                raise Fault("the episode got no score: every reward gave None")
    if final:
        player.show(final)
    episode = Episode(opening, (), tuple(turns), Stop.DONE, final)
    components = "".join(f", {name} {value:g}" for name, value in episode.components.items())
    player.tell(f"{'Success' if episode.success else 'No success'}, reward {episode.reward:g}{components}")
    return episode


def _reader(name: str, task: Task, model: ModelConfig | None) -> Reader:
    has_tools = reads_calls(name, task)
    if not (model and (has_tools or find_env(task.env).prompts_itself)):
        return Reader()
    if not (imitated := template_to_imitate(model, _warn)):
        return Reader()
    template = ChatTemplate(model.path, *imitated)
    try:
        template.check_tools()
    except InputError as error:
        if has_tools:
            raise
        _warn(str(error))
    return template.reader


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


@asynccontextmanager
async def _environment(task: Task, machine: Machine | None) -> AsyncIterator[GuardedEnv]:
    env = GuardedEnv(task, machine)
    lock = machine and HostLock(machine, task.timeouts.silence)
    dirty = lock and await lock.acquire(uuid.uuid4().hex, task.timeouts.lease)
    try:
        if dirty:
            await _watched(env.probe(), "probe", task.timeouts.step)
        yield env
    finally:
        try:
            await _watched(env.close(), "close", task.timeouts.close)
        except Fault as fault:
            _warn(str(fault))
        # After a fault the lock stays taken, and marked, until this process has gone and can send nothing more.
        if lock and env.answered:
            lock.release(clean=True)


async def _watched(call: Any, phase: str, limit: float) -> Any:
    """An environment that blocks the event loop cannot be timed out from inside it."""

    def give_up() -> None:
        print(f"rollmesh: {phase} gave no answer within {limit:g} s", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(limit + _OVERRUN_SECONDS, give_up)
    timer.daemon = True
    timer.start()
    try:
        return await call
    finally:
        timer.cancel()
