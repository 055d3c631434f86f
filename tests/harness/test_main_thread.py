"""Timer signals work on the main thread alone, and checkers take a failure to set one for a wrong answer."""

import asyncio
import signal

import pytest

import rollmesh
from rollmesh.harness import calling
from rollmesh.harness.agent_thread import AgentThread, NeedsMainThread
from rollmesh.utils.functions import Function
from rollmesh.utils.shutdown import on_lasting_loop
from tests.support.habits import guarded

pytestmark = pytest.mark.timeout(60, method="thread")  # the other method's alarm would be switched off
DRY = {"engine": {"name": "scripted", "replies": ["a"]}, "cluster": {"local": True}, "eval": {"every": 0}}


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setattr(calling, "_use_timers", set())
    earlier = signal.getsignal(signal.SIGALRM)
    yield
    signal.signal(signal.SIGALRM, earlier)


async def test_a_reward_with_an_alarm_scores_as_in_a_plain_script():
    function = Function("tests.support.habits:guarded", "reward")
    calls = (calling.call(function, {"completion": "", "sleeps": sleeps}) for sleeps in (0, 600, 0))
    assert await asyncio.gather(*calls) == [guarded("", sleeps) for sleeps in (0, 600, 0)] == [1, 0, 1]


async def test_an_alarm_whose_handler_was_set_on_import_rings_in_the_reward():
    def hangs():
        signal.alarm(600)
        try:
            signal.raise_signal(signal.SIGALRM)
        except ZeroDivisionError:
            return "cut short"
        finally:
            signal.alarm(0)

    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    assert await calling.call(Function("hangs", "reward", hangs), {}) == "cut short"


async def test_an_agent_with_an_alarm_is_a_fault_even_if_it_swallows_everything():
    def agent():
        try:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        except BaseException:
            return 0

    thread = AgentThread(agent, lambda: None)
    await thread.ended.wait()
    assert isinstance(thread.error, NeedsMainThread) and "main thread" in str(thread.error)


@pytest.mark.slow
async def test_local_mode_has_the_main_thread_also_where_a_loop_runs_as_in_a_notebook(tmp_path):
    settings = {"run": {"dir": str(tmp_path), "steps": 1, "viewer": False}, "rollout": {"n": 2, "groups": 1}}
    run = rollmesh.train([DRY, settings], env="tests.support.habits:Alarm")
    assert run.metrics[-1]["train/reward_mean"] == 2


async def test_the_loop_that_was_set_aside_goes_on():
    async def inner():
        await asyncio.sleep(0)
        return asyncio.get_running_loop()

    outer, task = asyncio.get_running_loop(), asyncio.current_task()
    assert on_lasting_loop(inner()) is not outer
    await asyncio.sleep(0)
    assert (asyncio.get_running_loop(), asyncio.current_task()) == (outer, task)
