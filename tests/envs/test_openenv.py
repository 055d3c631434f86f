import asyncio
from contextlib import ExitStack

import pytest

from rollmesh.config import Task
from rollmesh.envs.openenv.env import OpenEnv
from rollmesh.envs.openenv.text import Actions, render
from rollmesh.errors import EnvCrash, EnvFault, EnvTimeout, InputError
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import machines_of
from tests.support.agentgym import dead_address

slow = pytest.mark.slow
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("fields", "chosen", "reply", "action"),
    [
        ({"a": NUMBER, "b": TEXT}, None, 'Not {"a": 1} but\n```json\n{"a": 2, "b": "}"}\n```', {"a": 2, "b": "}"}),
        ({"a": NUMBER, "b": TEXT}, None, '{"b": {"a": 1}, oops}', None),
        ({"a": NUMBER, "b": TEXT}, None, '{"a": NaN}', None),
        ({"a": NUMBER, "b": TEXT}, None, '{"b": "\\ud800"}', None),
        pytest.param({"a": NUMBER, "b": TEXT}, None, '{"a":' * 10_000, None, id="deep"),
        ({"a": NUMBER, "b": TEXT}, "b", ' {"b": 1} ', {"b": '{"b": 1}'}),
        ({"b": TEXT, "metadata": {}}, None, " 12\n", {"b": "12"}),
        ({"b": {"anyOf": [TEXT, {"type": "null"}]}}, None, "12", {"b": "12"}),
        ({"b": TEXT}, None, '{"b": "x"}', {"b": "x"}),
        ({"b": TEXT}, None, "print({})", {"b": "print({})"}),
        ({"a": {"type": "array"}}, None, "[1, 2]", {"a": [1, 2]}),
    ],
)
def test_a_reply_becomes_an_action(fields, chosen, reply, action):
    assert Actions({"properties": fields}, chosen).parse(reply) == action


def test_an_observation_becomes_text():
    observation = {"room": "A hall.", "doors": ["n", "é"], "keys": 0, "error": None, "metadata": {"answer": "n"}}
    assert render(observation, None) == 'room: A hall.\ndoors: ["n", "é"]\nkeys: 0'
    assert render(observation, ["room"]) == "A hall."
    with pytest.raises(EnvFault, match="did you mean room"):
        render(observation, ["rooms"])


def test_each_place_on_a_server_is_a_machine_whatever_its_address_is_called():
    def names(**config):
        return [machine.name for machine in machines_of("t", Task(env="openenv", config=config))]

    assert names(url="ws://localhost:1/ws") == names(url="http://127.0.0.1:1/") == ["127.0.0.1:1/session-1"]
    assert len(names(url=["127.0.0.1:1", "127.0.0.1:2"], sessions=3)) == 6
    assert names(url="127.0.0.1:1", sessions=None) == []
    with pytest.raises(InputError, match="did you mean sessions"):
        names(url="127.0.0.1:1", session=2)


@pytest.fixture
def serve():
    from tests.support import openenv  # its import takes seconds

    with ExitStack() as servers:
        yield lambda action="Add", **more: servers.enter_context(openenv.serving(getattr(openenv, action), **more))


@pytest.fixture
async def episode(serve):
    made = []

    def make(url, timeouts=None, **config):
        made.append(GuardedEnv(Task(env="openenv", config={"url": url, **config}, timeouts=timeouts or {})))
        return made[-1]

    yield make
    for env in made:
        await env.close()


@slow
async def test_an_episode_keeps_its_state_through_invalid_actions(serve, episode, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", dead_address())
    env = episode((server := serve()).url, reset={"bonus": 2})
    opening = await env.reset(5)
    assert opening.observation.text == "count: 7" and '"amount"' in opening.system_prompt
    replies = '{"amount": 1}', "one more", '{"amount": "x", "colour": 1}', "x" * 70_000, 'So: {"amount": 2}'
    outcomes = [await env.step(reply) for reply in replies]
    assert [one.valid for one in outcomes] == [True, False, False, False, True]
    assert [(one.reward, one.done, one.success) for one in outcomes] == [(0, False, False)] * 4 + [(1, True, True)]
    assert "amount: Input should be a valid integer" in outcomes[2].observation.text
    await env.close()
    assert (server.open, server.actions) == (0, [{"amount": 1}, {"amount": 2}])


@slow
async def test_text_goes_into_the_only_field_and_an_answer_has_a_limit(serve, episode):
    env = episode(serve("Say").url, observation_fields="heard", max_response_bytes=10_000)
    await env.reset(0)
    assert (await env.step(" hello ")).observation.text == "hello"
    with pytest.raises(EnvFault, match="more than max_response_bytes"):
        await env.step("x" * 20_000)


@slow
@pytest.mark.parametrize(("capacity", "most"), [(None, 1), (3, 3)])
async def test_a_group_larger_than_the_server_takes_turns(capacity, most, serve, episode):
    server = serve(capacity=capacity)

    async def play(env):
        await env.reset(9)
        while server.most < most:
            await asyncio.sleep(0.005)
        outcome = await env.step('{"amount": 1}')
        await env.close()
        return outcome.reward

    assert await asyncio.gather(*(play(episode(server.url)) for _ in range(8))) == [1] * 8
    assert (server.most, server.open) == (most, 0)


@slow
async def test_a_server_that_stays_full_is_a_fault_unless_another_has_room(serve, episode):
    full, free = serve(), serve()
    await episode(full.url).reset(0)
    with pytest.raises(EnvFault, match=r"no place came free within capacity_wait .*CAPACITY_REACHED"):
        await episode(full.url, capacity_wait=0.1).reset(0)
    await episode([full.url, free.url], capacity_wait=0).reset(0)
    assert free.open == 1


@slow
async def test_failures_during_a_step(serve, episode):
    env = episode((server := serve()).url, timeouts={"step": 1})
    await env.reset(0)
    with pytest.raises(EnvCrash, match="EXECUTION_ERROR: the counter broke"):
        await env.step('{"amount": 1, "note": "crash"}')
    with pytest.raises(EnvTimeout):
        await env.step('{"amount": 1, "note": "hang"}')
    await env.close()
    server.go_on.set()
    await (env := episode(server.url)).reset(0)
    # Once openenv reports this as a VALIDATION_ERROR, `done` is false and the special case can go.
    outcome = await env.step('{"amount": 1, "note": "rude"}')
    assert (outcome.valid, outcome.done, outcome.reward) == (False, True, 0)


@slow
async def test_doctor_takes_no_place(serve, monkeypatch):
    monkeypatch.setattr("rollmesh.web.client.RECONNECT_PAUSES", ())
    server = serve()
    found = await OpenEnv.checks({"url": [server.url, dead_address()]})
    assert found[0][1] is None and "cannot connect" in found[1][1] and not server.most
    ((_, problem, _),) = await OpenEnv.checks({"url": server.url, "action_field": "amont"})
    assert "did you mean amount" in problem


@slow
@pytest.mark.parametrize(("config", "success"), [({}, False), ({"success_field": "success"}, True)])
async def test_a_field_named_success_counts_only_if_asked_for(serve, episode, config, success):
    await (env := episode(serve().url, **config)).reset(0)
    outcome = await env.step('{"amount": 1, "note": "quit"}')
    assert (outcome.done, outcome.reward, outcome.success) == (True, 0, success)
    await env.close()
