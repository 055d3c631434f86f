import pytest

from rollmesh.envs.agentgym.dialects import DIALECTS
from rollmesh.envs.agentgym.env import AgentGym
from rollmesh.errors import EnvFault
from tests.support.agentgym import HANG_UP, Replay, dead_address

RECORDED_PLAYS = {
    "textcraft": (31, ["invalid action", "inventory", "unobtainable", "craft too early", "get", "winning craft"], 1),
    "babyai": (0, ["invalid action", "list actions", "winning move"], 0.8875),
}


@pytest.mark.parametrize("name", RECORDED_PLAYS)
async def test_the_recorded_exchanges(name, episode):
    item, steps, score = RECORDED_PLAYS[name]
    with Replay(name, "create", "reset", *steps, "close") as server:
        env, outcomes = episode(name, server.url), []
        opening = await env.reset(item)
        assert opening.observation.text == server.exchanges["reset"]["response"]["body"]["observation"]
        for exchange in map(server.exchanges.get, steps):
            outcomes.append(await env.step(f"Thought:\nSo.\n\nAction:\n{exchange['request']['json']['action']}."))
            assert outcomes[-1].observation.text == exchange["response"]["body"]["observation"]
        await env.close()
    assert not server.left and server.sent("/close") == [server.exchanges["close"]["request"]["json"]]
    assert [one.valid for one in outcomes] == [False] + [True] * (len(steps) - 1)
    assert [(one.reward, one.done, one.success) for one in outcomes[-2:]] == [(0, False, False), (score, True, True)]


@pytest.mark.parametrize("name", RECORDED_PLAYS)
@pytest.mark.parametrize(("note", "said"), [("step unknown id", "200: The id 999"), ("missing field", "422")])
async def test_a_recorded_error_is_a_fault(name, note, said, episode):
    with Replay(name, "create", "reset", "invalid action", "close") as server:
        server.exchanges["invalid action"]["response"] = server.exchanges[note]["response"]
        env = episode(name, server.url)
        await env.reset(RECORDED_PLAYS[name][0])
        with pytest.raises(EnvFault, match=said):
            await env.step("Action: dance")
        await env.close()
    assert not server.left


@pytest.mark.parametrize(("last", "score"), [("stop [7]", 1), ("stop [8]", 0), ("scroll [down]", 0)])
async def test_webarena_shows_the_objective_and_pays_only_at_stop(last, score, gym, episode):
    env = episode("webarena", gym("webarena").url)
    assert "OBJECTIVE: Say 7" in (await env.reset(7)).observation.text
    outcomes = [await env.step(f"So ```{action}```") for action in ("click [1]", "click [404]", "dance", last)]
    assert [(one.reward, one.valid) for one in outcomes] == [(0, True), (0, False), (0, False), (score, True)]
    assert (outcomes[-1].done, outcomes[-1].success) == ("stop" in last, bool(score))


@pytest.mark.parametrize("last", [100, -100, 40])
async def test_rewards_add_up_to_the_last_score(last, gym, episode):
    env = episode("sciworld", gym("sciworld").url)
    assert (await env.reset(0)).observation.text == "Boil water.\nA kitchen."
    outcomes = [await env.step(reply) for reply in ("Hm.", "Action: earn 25", "Hm.", f"Action: earn {last}")]
    assert [one.reward for one in outcomes] == [8, 17, 0, last - 25]
    assert outcomes[-1].success == (last == 100)


async def test_searchqa_plays_training_questions_until_one_is_answered(gym, episode):
    env = episode("searchqa", gym("searchqa").url)
    assert (await env.reset(2)).observation.text == "Question: 51715?"
    replies = "<search>it</search>", "<answer>no</answer>", "<think>So.</think><answer>51715</answer>"
    outcomes = [await env.step(reply) for reply in replies]
    assert [(one.reward, one.done, one.success) for one in outcomes] == [(0, False, False)] * 2 + [(1, True, True)]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("textcraft", "inventory"),
        ("textcraft", "Action: inventory\nAction: inventory"),
        ("textcraft", "Action: ???"),
        ("sciworld", "Action: "),
        ("webarena", "```click [1]"),
        ("webarena", "``` ``` ```click [1]```"),
        pytest.param("webarena", "```click [1]```" + " " * 2**16, id="too long"),
        ("searchqa", "<search>it</answer>"),
    ],
)
async def test_a_malformed_reply_is_invalid_and_is_not_sent(name, reply, gym, episode):
    env = episode(name, (server := gym(name)).url)
    await env.reset(0)
    outcome = await env.step(reply)
    assert (outcome.valid, outcome.done, server.sent("/step")) == (False, False, [])
    assert outcome.observation.text


def failed_step(text):
    return {"observation": text, "reward": 0, "terminated": False, "truncated": False, "info": None}


@pytest.mark.parametrize("said", ["Invalid click action click [x]", "Cannot parse action from response x", "'\u2603'"])
def test_an_exception_that_the_reply_caused_in_webarena_is_an_invalid_action(said):
    assert not DIALECTS["webarena"].stepped(failed_step(said)).valid


@pytest.mark.parametrize(
    ("path", "answer", "said"),
    [
        ("/create", {"id": 0}, "no env_idx"),
        ("/reset", {"observation": "TimeoutError", "sites": "Error", "object": "Error"}, "TimeoutError"),
        ("/observation", (500, b"Internal Server Error"), "500"),
        ("/step", failed_step("Error: Env 0 is dead"), "Env 0 is dead"),
        ("/step", {"error": ""}, "with 200"),
        ("/step", {"observation": "", "reward": 1, "done": True}, "another shape"),
        ("/step", failed_step("") | {"reward": float("nan"), "terminated": True}, "another shape"),
        ("/step", b"<html>", "no JSON"),
        ("/step", failed_step("x" * 2000), r"more than max_response_bytes \(1000\)"),
        ("/step", HANG_UP, "no answer"),
    ],
)
async def test_a_failure_is_a_fault_and_leaves_no_instance(path, answer, said, gym, episode):
    (server := gym("webarena")).broken[path] = answer
    env = episode("webarena", server.url, max_response_bytes=1000)
    with pytest.raises(EnvFault, match=said):
        await env.reset(0)
        await env.step("```stop [0]```")
    await env.close()
    assert (server.open, len(server.sent(path))) == ({}, 1)


async def test_doctor_finds_a_dead_server_and_one_of_another_kind(gym, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", dead_address())
    servers = gym("webarena"), gym("sciworld")
    found = await AgentGym.checks({"name": "webarena", "url": [*(one.url for one in servers), dead_address()]})
    assert found[0][1] is None and "sciworld" in found[1][1] and "cannot connect" in found[2][1]
    assert [one.seen for one in servers] == [[("/", None)]] * 2
