"""Behind its guard, an environment can only answer or fault."""

import io
import struct
import time
import zlib

import numpy as np
import PIL.Image
import pytest

from rollmesh import Env, EnvFault, Observation, Outcome
from rollmesh.config.schema import Machine, Task
from rollmesh.errors import EnvCrash, EnvTimeout
from rollmesh.harness.guard import GuardedEnv
from rollmesh.types import ResetResult


@pytest.fixture
def guarded(monkeypatch):
    def guarded(task=None, machine=None, **methods):
        bare = {"__init__": lambda self, config: None, "reset": lambda self, seed: "hi"}
        env = type("Mine", (Env,), bare | methods)
        monkeypatch.setattr("rollmesh.harness.guard.find_env", lambda name: env)
        return GuardedEnv(Task(env="mine", **task or {}), machine)

    return guarded


@pytest.mark.parametrize(("given", "used"), [(None, "its own"), ("the task's", "the task's"), ("", "")])
async def test_the_tasks_system_prompt_takes_precedence(guarded, given, used):
    env = guarded({"system_prompt": given}, system_prompt=lambda self: "its own", tools=lambda self: ({"name": "ls"},))
    assert await env.reset(0) == ResetResult(Observation("hi"), used, [{"name": "ls"}])
    assert (await env.finish(), await env.close(), env.answered) == (None, None, True)


async def test_an_outcome_is_reduced_to_plain_data(guarded):
    info = {1: np.arange(2), "nan": float("nan"), "bytes": b"x"}
    env = guarded(step=lambda self, reply: Outcome(None, np.float32(0.5), np.True_, info=info))
    await env.reset(0)
    outcome = await env.step("go")
    assert outcome == Outcome(Observation(""), 0.5, True, info={"1": [0, 1], "nan": "nan", "bytes": "b'x'"})
    assert (type(outcome.reward), type(outcome.done)) == (float, bool)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "expected an Outcome, got None"),
        (Outcome(Observation(3)), "expected an Observation that holds text"),
        *((Outcome("", reward), "is not a finite number") for reward in (None, "1", 10**400, -np.inf)),
    ],
)
async def test_a_malformed_answer_is_a_fault_that_names_the_machine(guarded, answer, message):
    env = guarded(machine=Machine(name="vm-a"), step=lambda self, reply: answer)
    await env.reset(0)
    with pytest.raises(EnvFault, match=rf"^mine\.step on machine vm-a: .*{message}"):
        await env.step("go")


async def test_a_call_that_blocks_past_its_limit_is_a_timeout_and_stays_unanswered(guarded):
    env = guarded({"timeouts": {"step": 0.01}}, step=lambda self, reply: time.sleep(0.02) or Outcome("late", 1))
    await env.reset(0)
    with pytest.raises(EnvTimeout):
        await env.step("go")
    await env.close()
    assert env.answered is False


async def test_a_constructor_that_fails_is_a_crash(guarded):
    env = guarded(__init__=lambda self, config: config["url"])
    with pytest.raises(EnvCrash, match=r"mine\.reset: KeyError: 'url'"):
        await env.reset(0)
    await env.close()


async def test_an_episode_cannot_change_the_tasks_config(guarded):
    env = guarded({"config": {"rooms": [1]}}, __init__=lambda self, config: config["rooms"].clear())
    await env.reset(0)
    assert env.task.config == {"rooms": [1]}


async def test_only_false_or_an_error_fails_a_probe(guarded):
    await guarded().probe()
    with pytest.raises(EnvFault, match="found the machine unfit"):
        await (unfit := guarded(probe=classmethod(lambda cls, config: False))).probe()
    assert not unfit.answered


def header_of_a_huge_png():
    """Decoding it would fail, since it holds the data of one pixel."""
    PIL.Image.new("RGB", (1, 1)).save(buffer := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + buffer.getvalue()[24:29]
    return buffer.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + buffer.getvalue()[33:]


@pytest.mark.parametrize(
    ("limits", "observation", "message"),
    [
        ({}, Observation("x" * 1_000_001), "1,000,001 characters, and the task's limits.characters allows 1,000,000"),
        ({}, Observation("", [b"unread"] * 65), "65 images"),
        ({}, Observation("", [header_of_a_huge_png()]), "81,000,000 pixels"),
        ({"pixels": 7}, Observation("", [np.zeros((2, 2), np.uint8)] * 2), "8 pixels"),
    ],
    ids=["text", "images", "header", "sum"],
)
async def test_an_observation_past_a_limit_is_refused_unread(guarded, limits, observation, message):
    with pytest.raises(EnvFault, match=f"mine.reset: an observation holds {message}"):
        await guarded({"limits": limits}, reset=lambda self, seed: observation).reset(0)
    env = guarded({"limits": limits}, step=lambda self, reply: Outcome(observation))
    await env.reset(0)
    with pytest.raises(EnvFault, match=message):
        await env.step("go")
