"""Runs one environment instance behind deadlines and checks, so that all it can do is answer or fault."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from rollmesh.config import Task
from rollmesh.config.compat.vagen import own_config
from rollmesh.config.schema import Machine
from rollmesh.errors import EnvCrash, EnvFault, EnvTimeout, is_busy_server, is_infrastructure
from rollmesh.harness.env import Env
from rollmesh.harness.images import count_pixels, with_images_prepared
from rollmesh.harness.registry import find_env, seed_for
from rollmesh.harness.restore_hook import restore
from rollmesh.harness.stopwatch import Stopwatch, time_tasks_and_threads
from rollmesh.harness.validate import as_observation, as_outcome, awaited, plain
from rollmesh.types import Observation, Outcome, Progress, ResetResult, Transcript
from rollmesh.utils.redaction import describe

if TYPE_CHECKING:
    from rollmesh.harness.function_agent import FunctionAgent

log = logging.getLogger(__name__)


def time_limit(task: Task, machine: Machine | None, operation: str) -> float:
    """The longest that a method of `GuardedEnv` takes. A reset includes the machine's restore hook."""
    operation = "finish" if operation == "score_group" else operation
    restoring = operation == "reset" and machine and machine.restore
    return getattr(task.timeouts, operation) + (task.timeouts.restore if restoring else 0)


class GuardedEnv:
    """`answered` stays true while every call has come back, so that no request can still be at work on a machine.

    `blocked` is the seconds for which its calls have held the event loop without computing.
    """

    def __init__(self, task: Task, machine: Machine | None = None) -> None:
        self.task = task
        self.answered = True
        self.blocked = 0.0
        self._machine = machine
        self._config = copy.deepcopy(machine.config) if machine else own_config(task.config)
        self._env: Env | None = None

    async def probe(self) -> None:
        healthy = await self._call(
            "probe", self.task.timeouts.step, lambda: find_env(self.task.env).probe(self._config)
        )
        if healthy is False:
            self.answered = False  # so that the machine keeps its mark, and its next holder probes it too
            raise EnvFault(f"{self._label('probe')} found the machine unfit")

    async def reset(self, seed: int, progress: Progress | None = None) -> ResetResult:
        async def start() -> ResetResult:
            env = self._create(progress)
            observation = await self._prepared(as_observation(await awaited(env.reset(seed_for(self.task, seed)))))
            system, observation, prefill = _unframed(observation)
            prompt = system if self.task.system_prompt is None else self.task.system_prompt
            if prompt is None:
                prompt = await awaited(env.system_prompt())
            if not isinstance(prompt, str | None):
                raise EnvFault(f"system_prompt() should give text, not {type(prompt).__name__}")
            self._refuse_excess("the system prompt", "characters", len(prompt or ""))
            if not isinstance(prefix := await awaited(env.reply_prefix()), str):
                raise EnvFault(f"reply_prefix() should give text, not {type(prefix).__name__}")
            return ResetResult(
                observation,
                prompt,
                plain(await awaited(env.tools())),
                prefix,
                bool(env.truncates),
                scores_groups=bool(await awaited(env.scores_groups())),
                introduces_tools=bool(env.introduces_tools),
                prefill=prefill,
            )

        started = time.monotonic()
        if (machine := self._machine) and machine.restore:
            await self._call("restore", self.task.timeouts.restore, lambda: restore(machine))
        opening = await self._call("reset", self.task.timeouts.reset, start)
        return replace(opening, machine=machine.name if machine else None, reset_seconds=time.monotonic() - started)

    async def step(self, reply: str) -> Outcome:
        async def act() -> Outcome:
            return await self._checked(await awaited(self._started.step(reply)))

        watch = Stopwatch()
        outcome = await self._call("step", self.task.timeouts.step, act, watch)
        return replace(outcome, seconds=watch.seconds)

    async def given_up(self) -> bool:
        """It has no deadline and leaves `answered` alone, since it waits for the sampler and runs no user's code."""
        env = self._env
        return env is not None and env.prompts_itself and await cast("FunctionAgent", env).given_up()

    async def finish(self) -> Outcome | None:
        async def score() -> Outcome | None:
            outcome = await awaited(self._started.finish())
            return None if outcome is None else await self._checked(outcome)

        return await self._call("finish", self.task.timeouts.finish, score)

    async def score_group(
        self, seed: int, episodes: Sequence[Transcript], progress: Progress | None = None
    ) -> list[Outcome | None]:
        """In place of an episode: the instance is not reset."""

        async def score() -> list[Outcome | None]:
            finals = list(await awaited(self._create(progress).score_group(seed_for(self.task, seed), episodes)))
            if len(finals) != len(episodes):
                raise EnvFault(f"{len(episodes)} episodes got {len(finals)} outcomes")
            return [None if final is None else await self._checked(final) for final in finals]

        return await self._call("score_group", self.task.timeouts.finish, score)

    async def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            await self._call("close", self.task.timeouts.close, env.close)

    def _create(self, progress: Progress | None) -> Env:
        env = self._env = find_env(self.task.env)(self._config)
        env.training_progress = progress or Progress()
        return env

    @property
    def _started(self) -> Env:
        if self._env is None:
            raise EnvFault("the episode has not been reset")
        return self._env

    async def _checked(self, value: Any) -> Outcome:
        outcome = as_outcome(value)
        prepared = await self._prepared(outcome.observation)
        return outcome if prepared is outcome.observation else replace(outcome, observation=prepared)

    async def _prepared(self, observation: Observation) -> Observation:
        self._refuse_excess("an observation", "characters", sum(len(message.text) for message in observation.messages))
        if not (images := [image for message in observation.messages for image in message.images]):
            return observation
        self._refuse_excess("an observation", "images", len(images))
        self._refuse_excess("an observation", "pixels", await asyncio.to_thread(count_pixels, images))
        return await asyncio.to_thread(with_images_prepared, observation, self.task.images)

    def _refuse_excess(self, what: str, unit: str, count: int) -> None:
        if count > (limit := getattr(self.task.limits, unit)):
            raise EnvFault(f"{what} holds {count:,} {unit}, and the task's limits.{unit} allows {limit:,}")

    def _label(self, phase: str) -> str:
        return f"{self.task.env}.{phase}" + (f" on machine {self._machine.name}" if self._machine else "")

    async def _call(self, phase: str, limit: float, call: Callable[[], Any], watch: Stopwatch | None = None) -> Any:
        async def run() -> Any:
            return await awaited(call())

        answered, self.answered = self.answered, False
        time_tasks_and_threads()
        watch = watch or Stopwatch()
        try:
            async with watch.timeout(limit):
                result = await watch.timed(run())
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            if watch.seconds < limit:
                log.exception("%s failed", self._label(phase))
                kind = EnvFault if is_infrastructure(error) or is_busy_server(error) else EnvCrash
                raise kind(f"{self._label(phase)}: {describe(error)}") from None
        else:
            if watch.seconds < limit:  # a call that blocks cannot be cancelled, only found late
                self.answered = answered
                return result
        finally:
            self.blocked += watch.blocked
        raise EnvTimeout(f"{self._label(phase)} gave no answer within {limit:g} s")


def _unframed(observation: Observation) -> tuple[str | None, Observation, str]:
    """Of a list of messages: a first one of the system's, those between, and a last one of the assistant's."""
    messages, system, prefill = [*observation.earlier, replace(observation, earlier=())], None, ""
    if len(messages) > 1 and messages[0].role == "system" and not messages[0].images:
        system = messages.pop(0).text
    if len(messages) > 1 and messages[-1].role == "assistant":
        prefill = messages.pop().text
    return system, replace(messages[-1], earlier=tuple(messages[:-1])), prefill
