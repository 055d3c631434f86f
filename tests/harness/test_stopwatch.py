import asyncio
import os
import time

import pytest

from rollmesh import Env, Observation, Outcome
from rollmesh.config import Task
from rollmesh.driver.metrics import batch_metrics, eval_metrics
from rollmesh.harness.guard import GuardedEnv
from rollmesh.types import Stop
from tests.support.rig import Rig, configure

BLOCKER = "tests.support.habits:Blocker"


class Waits(Env):
    async def reset(self, seed):
        return Observation("go")

    async def step(self, reply):
        for _ in range(3):
            await asyncio.sleep(0.001)
        return Outcome(Observation("ok"))


class BlocksInTask(Waits):
    async def step(self, reply):
        async def work():
            time.sleep(0.02)

        await asyncio.gather(work())
        return Outcome(Observation("ok"))


class BlocksInThread(Waits):
    async def step(self, reply):
        await asyncio.to_thread(time.sleep, 0.1)
        return Outcome(Observation("ok"))


def blockers(seconds):
    task = f"{{env: {BLOCKER}, config: {{block: 0.02, turns: 4}}, timeouts: {{episode: {seconds}}}}}"
    return Rig(configure(f"tasks.walk={task}"))


@pytest.mark.slow
async def test_time_behind_neighbours_that_block_is_not_charged_to_an_episode():
    rig = blockers(0.6)  # each takes 0.08 s, and all together 1.28 s

    async def let_others_go():
        await asyncio.sleep(0)

    group = await rig.trouble("generate", let_others_go).group(n=16)
    assert [(episode.stop, episode.reward) for episode in group.episodes] == [(Stop.DONE, 1)] * 16
    assert batch_metrics([group])["rollout/at_time_limit"] == 0


async def test_its_own_blocking_is_charged_and_counted():
    group = await blockers(0.01).group(n=2)
    assert [(episode.stop, len(episode.turns)) for episode in group.episodes] == [(Stop.TIME_LIMIT, 1)] * 2
    assert batch_metrics([group])["rollout/at_time_limit"] == eval_metrics([group])["eval/walk/at_time_limit"] == 1


@pytest.mark.slow
async def test_a_call_does_not_time_out_behind_a_neighbour():
    waiting = GuardedEnv(Task(env=f"{__name__}:Waits", timeouts={"step": 0.4}))
    blocking = GuardedEnv(Task(env=BLOCKER, config={"block": 0.6, "turns": 1}))
    await asyncio.gather(waiting.reset(0), blocking.reset(0))
    began = time.monotonic()
    waited, blocked = await asyncio.gather(waiting.step(""), blocking.step(""))
    assert waited.seconds < 0.4 < 0.6 <= blocked.seconds <= time.monotonic() - began
    assert waiting.blocked < 0.4 < blocking.blocked


@pytest.mark.slow
@pytest.mark.parametrize("env", ["BlocksInTask", "BlocksInThread"])
async def test_neighbours_that_block_in_a_task_or_fill_the_threads_are_not_charged(env):
    count = 48 if env == "BlocksInTask" else 10 * min(32, os.cpu_count() + 4)  # about 1 s in all
    envs = [GuardedEnv(Task(env=f"{__name__}:{env}")) for _ in range(count)]
    await asyncio.gather(*(one.reset(0) for one in envs))
    outcomes = await asyncio.gather(*(one.step("") for one in envs))
    assert 0.02 <= max(outcome.seconds for outcome in outcomes) < 0.5
