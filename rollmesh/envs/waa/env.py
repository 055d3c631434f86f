"""An episode on a WAA desktop."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from rollmesh.envs.waa.actions import InvalidAction, Verb
from rollmesh.envs.waa.checks import check, file_problems
from rollmesh.envs.waa.desktop import Desktop
from rollmesh.envs.waa.evaluator import Evaluator
from rollmesh.envs.waa.parser import Screen, parse_action, usage
from rollmesh.envs.waa.pool import as_machines, distinct
from rollmesh.envs.waa.scoring import score, scoring_problem, separate_checks, share_passed
from rollmesh.envs.waa.settings import Settings
from rollmesh.envs.waa.tasks import catalogue
from rollmesh.harness.env import Check, Env
from rollmesh.harness.messages import without_image_places
from rollmesh.types import Observation, Outcome

log = logging.getLogger(__name__)

_WAIT_IN_PAUSES = 2
_NOTES = {Verb.DONE: " when the task is complete", Verb.FAIL: " if the task is impossible"}


class WAADesktop(Env):
    """Steps pay nothing. `finish` pays the task's score, however the episode ended."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)
        self._clients = AsyncExitStack()
        self._steps = 0
        self._gave_up = False
        self._warnings: list[str] = []

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int | None:
        """A lone task has no row to hold out, so it is evaluated on itself."""
        rows = catalogue(Settings.of(config))
        if problem := file_problems(rows):  # every run asks for the size before it starts
            _log_once(f"task {problem}")
        return len(rows) if len(rows) > 1 else None

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> list[str]:
        return [row.stem if isinstance(row, Path) else row for row in catalogue(Settings.of(config))]

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int:
        return Settings.of(config).max_steps

    @classmethod
    def machines(cls, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        return as_machines(distinct(Settings.of(config)))

    @classmethod
    def identify(cls, configs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return as_machines([Settings.of(config) for config in configs])

    @classmethod
    async def probe(cls, config: Mapping[str, Any]) -> None:
        settings = Settings.of(config)
        async with aclosing(Desktop(settings)) as desktop:
            await desktop.probe()
        async with aclosing(await Evaluator.find(settings)) as evaluator:
            await evaluator.probe()

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        return await check(Settings.of(config))

    def system_prompt(self) -> str:
        screen = self._screen
        units = (
            "fractions of the screen, from 0 to 1"
            if screen.fractional
            else f"pixels of the {screen.width}x{screen.height} screen"
        )
        return "\n".join(
            [
                "You control a computer and see its screen. Write exactly one of these actions in each reply:",
                *(usage(verb) + _NOTES.get(verb, "") for verb in Verb),
                f"X and Y are {units}, measured from the top left.",
            ]
        )

    async def reset(self, seed: int) -> Observation:
        settings = self.settings
        self._desktop = await self._clients.enter_async_context(aclosing(Desktop(settings)))
        self._evaluator = await self._clients.enter_async_context(aclosing(await Evaluator.find(settings)))
        rows = catalogue(settings)
        task = self._task = await self._evaluator.task(rows[seed % len(rows)])
        if problem := scoring_problem(task):
            self._warn(problem)
        if not await self._desktop.close_windows():
            self._warn("the server cannot close windows, so the last episode's stay open")
        if skipped := await self._evaluator.run(task.setup):
            self._warn(f"the evaluate server skipped setup steps of type {', '.join(skipped)}")
        await asyncio.sleep(settings.setup_wait)
        return await self._look(f"Task: {task.instruction}")

    async def step(self, reply: str) -> Outcome:
        self._steps += 1
        info: dict[str, Any] = {"step": self._steps}
        try:
            action = parse_action(reply, self._screen)
        except InvalidAction as error:
            return await self._outcome(f"Invalid action: {error}.", info, valid=False)
        info["action"] = str(action.verb)
        if action.points:  # as fractions, since the stored screenshot may be scaled
            info["pointer"] = [[x / self._screen.width, y / self._screen.height] for x, y in action.points]
        if action.verb in (Verb.DONE, Verb.FAIL):
            self._gave_up = action.verb is Verb.FAIL
            return Outcome(Observation(""), done=True, info=info)
        if action.verb is Verb.WAIT:
            await asyncio.sleep(_WAIT_IN_PAUSES * self.settings.action_wait)
        else:
            info["command"] = await self._desktop.perform(action)
            await asyncio.sleep(self.settings.action_wait)
        return await self._outcome(f"Screen after step {self._steps}.", info)

    async def finish(self) -> Outcome:
        reward = 0.0
        if self.settings.evaluate_at_done:
            reward, skipped = await score(self._task, self._gave_up, self._desktop, self._evaluator)
            if skipped:
                self._warn(f"the evaluate server skipped post-steps of type {', '.join(skipped)}")
        else:
            self._warn("evaluate_at_done is false, so it is not scored")
        info = {"task_id": self._task.id} | ({"warnings": self._warnings} if self._warnings else {})
        outcome = Outcome(Observation(""), reward, done=True, success=reward >= 1, info=info)
        if self.settings.partial_credit and self.settings.evaluate_at_done:
            return await self._with_partial_credit(outcome)
        return outcome

    async def close(self) -> None:
        await self._clients.aclose()

    async def _with_partial_credit(self, outcome: Outcome) -> Outcome:
        """The component `score` keeps WAA's own figure."""
        reward = outcome.reward
        if separate_checks(self._task) and not (outcome.success or self._gave_up):
            share = await share_passed(self._task, self._desktop, self._evaluator)
            reward = max(reward, self.settings.partial_credit * share)
        return replace(outcome, reward=reward, components={"score": outcome.reward})

    async def _outcome(self, text: str, info: dict[str, Any], valid: bool = True) -> Outcome:
        if self._steps >= self.settings.max_steps:  # no model will see this screen
            return Outcome(Observation("" if valid else without_image_places(text)), done=True, valid=valid, info=info)
        return Outcome(await self._look(text), valid=valid, info=info)

    async def _look(self, text: str) -> Observation:
        png, size = await self._desktop.screenshot()
        self._screen = Screen(*size, fractional=self.settings.action_type == "fractional")
        return Observation(without_image_places(text), (png,), await self._desktop.state_key(png))

    def _warn(self, problem: str) -> None:
        self._warnings.append(problem)
        _log_once(f"task {self._task.id}: {problem}")


@cache
def _log_once(warning: str) -> None:
    log.warning("%s", warning)
