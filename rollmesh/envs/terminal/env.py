"""An episode of a terminal task: the agent works in a fresh sandbox, and then the task's tests are run there."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollmesh.envs.terminal import calls
from rollmesh.envs.terminal.catalogue import tasks_of
from rollmesh.envs.terminal.engine import CALL_SECONDS, INSTALL, Engine
from rollmesh.envs.terminal.leftovers import is_abandoned, things
from rollmesh.envs.terminal.programs import Programs
from rollmesh.envs.terminal.sandbox import Sandbox
from rollmesh.envs.terminal.scoring import SHELL_STATE, Verdict, run_tests
from rollmesh.envs.terminal.settings import Settings
from rollmesh.envs.terminal.solution import solution_of, solved
from rollmesh.envs.terminal.task import TerminalTask
from rollmesh.envs.terminal.workbench import Workbench
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.env import Check, Env
from rollmesh.types import Observation, Outcome

QUEUE_SECONDS = 1800
"""The wait for a turn to build, or for a network."""


class Terminal(Env):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)
        self.sandbox: Sandbox | None = None
        self._programs: Programs | None = None
        self._acted = False

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int:
        tasks = tasks_of(settings := Settings.of(config))
        Engine(settings.engine)
        return len(tasks)

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> list[str]:
        return [f"{task.name}: {task.instruction}" for task in tasks_of(Settings.of(config))]

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int:
        return 20

    @classmethod
    def reads_calls(cls, config: Mapping[str, Any]) -> bool:
        return Settings.of(config).commands != "fenced"

    @classmethod
    def least_timeouts(cls, config: Mapping[str, Any]) -> Mapping[str, float]:
        """A slow command or test must meet the task's own limit, which is scored, before ours, which is a fault."""
        tasks = tasks_of(Settings.of(config))
        reset = QUEUE_SECONDS + max(task.build_timeout * len(task.compose.services) for task in tasks)
        agent = max(task.agent_timeout for task in tasks) + 2 * CALL_SECONDS
        finish = 2 * reset + agent + 4 * (max(task.test_timeout for task in tasks) + 3 * CALL_SECONDS)
        return {"reset": reset, "step": agent, "episode": agent, "finish": finish, "close": CALL_SECONDS}

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        try:
            await (engine := Engine(Settings.of(config).engine)).greet()
        except (InputError, EnvFault) as error:
            return [("a container engine answers", str(error), f"Start it, or {INSTALL}.")]
        left = sum(map(is_abandoned, await things(engine)))
        problem = f"{left} container(s), network(s) or volume(s) have lost their owner" if left else None
        return [(f"{engine.name} answers", None, ""), ("earlier runs left nothing", problem, "Run `rollmesh clean`.")]

    async def reset(self, seed: int) -> Observation:
        tasks = await asyncio.to_thread(tasks_of, self.settings)
        return await self.begin(tasks[seed % len(tasks)])

    async def begin(self, task: TerminalTask) -> Observation:
        self.sandbox = Sandbox(task, self.settings)
        self._workbench = Workbench(self.sandbox, self.settings)
        await self.sandbox.start()
        self._programs = await Programs.survey(self.sandbox) if self.settings.restore_programs else None
        return Observation(task.instruction)

    def system_prompt(self) -> str:
        return calls.system_prompt(self.settings.commands)

    def tools(self) -> Sequence[Mapping[str, Any]] | None:
        return None if self.settings.commands == "fenced" else calls.schemas()

    async def step(self, reply: str) -> Outcome:
        workbench, asked, answers = self._workbench, calls.parse(reply, self.settings.commands), []
        if not asked:
            return Outcome(Observation(""), done=True, valid=self._acted)
        for call in asked:
            answers.append(call if isinstance(call, str) else await workbench.perform(call))
            self._acted |= not isinstance(call, str)
            if ending := workbench.damage or (workbench.left <= 0 and "The time for this task is up."):
                answers[-1] += f"\n{ending}"
                break
        assert self.sandbox
        await self.sandbox.check_sidecars()  # now, so that an action which crashes one comes under `on_crash`
        valid = not any(isinstance(call, str) for call in asked)
        return Outcome(calls.shown(reply, self.settings.commands, answers), done=bool(ending), valid=valid)

    async def finish(self) -> Outcome:
        assert self.sandbox
        verdict, settings = await self._judge(self.sandbox), self.settings
        score = verdict.score or 0.0
        reward = (float(score >= 1) if settings.reward == "all" else score) + settings.completion_bonus * (score >= 1)
        info = {"task_name": self.sandbox.task.name, "score": score, "test_results": verdict.tests}
        text = verdict.note or f"The tests gave {score:g}."
        return Outcome(Observation(text), reward, done=True, success=score >= 1, info=info)

    async def close(self) -> None:
        if self.sandbox:
            try:
                await self._workbench.close()
            finally:
                await self.sandbox.close()

    async def _judge(self, sandbox: Sandbox) -> Verdict:
        task, shell = sandbox.task, self._workbench.last
        await sandbox.check_disk()
        if damage := await sandbox.damage():
            return Verdict(0.0, damage)
        if task.same_shell and shell and not shell.busy:
            shell.start(f"{{ export -p; echo \"cd '$PWD'\"; }} > {SHELL_STATE}")
            await shell.wait(10)
        if self.settings.background == "kill":
            await sandbox.restart()
        await sandbox.check_sidecars()
        if not (self._programs and (replaced := await self._programs.replaced())):
            return await self._test(sandbox)
        if not await self._programs.restore(replaced):
            return Verdict(0.0, f"{min(replaced)} was replaced, and could not be put back.")
        if ((verdict := await self._test(sandbox)).score or 0) >= 1:
            return verdict
        await self._check_restoring(task, replaced)
        return replace(verdict, note=f"{min(replaced)} was put back before the tests. {verdict.note}".strip())

    async def _check_restoring(self, task: TerminalTask, replaced: set[str]) -> None:
        """A task may ask for one of these programs to be changed. Then its own solution changes it too."""
        if not (solution := solution_of(task)):
            return
        control = await self._start_again(task)
        programs = await Programs.survey(control)
        async with solved(control, solution, self.settings):
            needed = replaced & await programs.replaced()
            if not (needed and await programs.restore(needed)):
                return
            if ((await run_tests(control, self._by_summary(task))).score or 0) < 1:
                raise EnvFault(
                    f"the solution of {task.name} changes {min(needed)}, and fails once that is put back for the "
                    "tests; play this task with restore_programs: false"
                )

    async def _start_again(self, task: TerminalTask) -> Sandbox:
        await self.close()
        self.sandbox = Sandbox(task, self.settings)
        await self.sandbox.start()
        return self.sandbox

    def _by_summary(self, task: TerminalTask) -> bool:
        return self.settings.reward == "share" or not task.harbor

    async def _test(self, sandbox: Sandbox) -> Verdict:
        """Where the tests give no verdict or are changed, the agent is to blame unless that happens without it too."""
        task, by_summary = sandbox.task, self._by_summary(sandbox.task)
        for _ in range(2):  # a download may have failed
            if ((verdict := await run_tests(sandbox, by_summary)).score or 0) < 1:
                await sandbox.check_sidecars()
            if verdict.score is not None and not verdict.changed:
                return verdict
            if damage := await sandbox.damage():
                return Verdict(0.0, damage)
            if verdict.final or verdict.score is not None:
                break
        control = await self._start_again(task)
        if (untouched := await run_tests(control, by_summary)).score is None:
            raise EnvFault(f"the tests of {task.name} do not work in an untouched container either. {untouched.note}")
        if forged := verdict.changed - untouched.changed:
            return Verdict(0.0, f"/{min(forged)} was changed while the tests ran.")
        return verdict
