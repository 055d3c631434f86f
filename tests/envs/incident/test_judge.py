import json

import pytest

from rollmesh.envs.incident.env import Incident
from rollmesh.errors import EnvFault
from tests.support.chat_server import chat_server, completion, failure
from tests.support.incidents import shift


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "the-key")
    with chat_server(key="the-key") as server:
        server.config = {"judge": {"url": server.url, "model": "only", "key_variable": "JUDGE_KEY"}}
        yield server


@pytest.mark.parametrize(("grade", "reward"), [(0, 0.8), (5, 0.9), (10, 1)])
async def test_the_grade_decides_half_of_the_diagnosis(judge, grade, reward):
    judge.answer = lambda body: completion(f'Fine. {{"grade": {grade}}}')
    async with shift("oom_kill", **judge.config) as on_call:
        assert (await on_call.scripted()).reward == reward
    case = json.loads(judge.requests[0]["messages"][1]["content"])
    assert "OOMKilled" in case["what_happened"] and case["postmortem"]["root_cause"] == "oom_kill"


@pytest.mark.parametrize("character", ["x", "\N{FIRE}", "\x01"])
async def test_no_postmortem_overflows_the_judge(judge, character):
    judge.answer = lambda body: completion('{"grade": 0}')
    async with shift("oom_kill", **judge.config) as on_call:
        await on_call.act("rollback_deployment", deployment="payments-api")
        await on_call.act("submit_postmortem", root_cause="oom_kill", timeline=character * 3000)
        assert (await on_call.env.finish()).reward == 0.8
    assert 2000 < len(judge.requests[0]["messages"][1]["content"].encode()) < 2500


async def test_no_grade_makes_up_for_a_missing_repair(judge):
    async with shift("oom_kill", **judge.config) as on_call:
        assert (await on_call.end("oom_kill")).reward == 0
    assert not judge.requests


@pytest.mark.parametrize("answer", [failure(503, "busy"), completion("Good."), completion('{"grade": 11}'), (200, "<")])
async def test_a_judge_without_a_grade_is_a_fault(judge, answer):
    judge.answer = lambda body: answer
    async with shift("oom_kill", **judge.config) as on_call:
        with pytest.raises(EnvFault, match="the judge"):
            await on_call.scripted()


async def test_the_checks_try_the_judge_and_never_quote_its_key(judge, monkeypatch):
    judge.answer = lambda body: completion('{"grade": 3}')
    assert [problem for _, problem, _ in await Incident.checks(judge.config)] == [None]
    monkeypatch.setenv("JUDGE_KEY", "a-wrong-key")
    ((_, problem, _),) = await Incident.checks(judge.config)
    assert "401" in problem and "a-wrong-key" not in problem
