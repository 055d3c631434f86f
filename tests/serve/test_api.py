"""The HTTP API on a real socket, over environments in this process."""

import asyncio
import base64
import io
import json
import os
import socket
import sys
from contextlib import AsyncExitStack
from unittest.mock import AsyncMock

import httpx
import jsonschema
import PIL.Image
import pytest

from rollmesh import Env, EnvFault, Observation, Outcome
from rollmesh.config import Task
from rollmesh.errors import InputError
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import find_env
from rollmesh.jobs.cli.proxy import proxy as proxy_command
from rollmesh.serve.api.auth import MAX_BODY_BYTES, TOKEN_VARIABLE, proxy_access
from rollmesh.serve.api.routes import make_app
from rollmesh.serve.api.sessions import HttpSessions, Offered
from rollmesh.web import middleware
from rollmesh.web.server import Access, serving
from tests.support.components import PICTURES, few_shot_episode
from tests.support.pages import blocks, write_files

TOKEN = "0123456789abcdef"


class Till(Env):
    """Each step pays 1. Calls are logged, and those named in `held` wait there."""

    log, held = None, None

    @classmethod
    def size(cls, config):
        return 10

    async def note(self, call):
        self.log.append(call)
        while call in self.held:
            await asyncio.sleep(0.005)

    async def reset(self, seed):
        await self.note("reset")
        if seed == 9:
            raise EnvFault("no route")
        return Observation(f"Till {seed} \u00e9\ud800", [PIL.Image.new("RGB", (3, 2), "red")])

    async def step(self, reply):
        await self.note(reply)
        if reply in ("fault", "crash"):
            raise {"fault": EnvFault, "crash": KeyError}[reply]("gone")
        reward, won = float("nan") if reply == "nan" else 1.0, reply == "win"
        return Outcome(Observation(f"{reply:.9}\udfff"), reward, won, won, info={"odd": "\ud800"})

    async def finish(self):
        await self.note("finish")
        return Outcome(Observation("Scored."), 0.5)

    async def close(self):
        await self.note("close")


class OneMachine:
    """`Sessions` that take turns. `clean` says for each whether all of its calls were answered."""

    def __init__(self, task):
        self.task, self.lock, self.waiting, self.clean = task, asyncio.Lock(), 0, []

    async def open(self, task, isolated):
        self.waiting += 1
        try:
            await self.lock.acquire()
        finally:
            self.waiting -= 1
        env = GuardedEnv(self.task)
        close = env.close

        async def give_back():
            await close()
            self.clean.append(env.answered)
            self.lock.release()

        env.close = give_back
        return env


class Proxy(httpx.AsyncClient):
    async def open(self, **body):
        response = await self.post("/sessions", json={"task": "till", **body})
        return f"/sessions/{response.raise_for_status().json()['id']}"

    async def step(self, session, turn, reply, **options):
        return await self.post(f"{session}/step", json={"turn": turn, "reply": reply}, **options)


@pytest.fixture
async def start(monkeypatch):
    monkeypatch.setattr(Till, "log", [])
    monkeypatch.setattr(Till, "held", set())
    async with AsyncExitStack() as stack:

        async def started(name="till", idle=60, token="", **keys):
            offered = Offered.of(name, Task(**{"env": f"{__name__}:Till", "config": {"key": "secret"}, **keys}))
            access, machine = Access(token=token, variable=TOKEN_VARIABLE), OneMachine(offered.task)
            sessions, listener = HttpSessions({name: offered}, machine, idle), stack.enter_context(access.listen(0))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            await stack.enter_async_context(serving(make_app(sessions, access), listener))
            stack.push_async_callback(sessions.stop, 0, 5)
            proxy = await stack.enter_async_context(Proxy(base_url=url, timeout=30, trust_env=False, verify=False))
            proxy.machine, proxy.sessions = machine, sessions
            return proxy

        yield started


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def error(response):
    assert set(response.json()) == {"error", "detail"}
    return response.status_code, response.json()["error"]


async def test_an_episode_is_played_scored_and_closed_as_the_openapi_document_says(start):
    proxy = await start(reply_prefix="I", machines=["vm"])
    document = (await proxy.get("/openapi.json")).json()

    async def call(method, path, status, id="", **body):
        response = await proxy.request(method, path.format(id=id), json=body or None)
        assert response.status_code == status
        schema = document["paths"][path][method]["responses"][str(status)]["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(response.json())
        assert "secret" not in response.text
        return response.json()

    (task,) = await call("get", "/tasks", 200)
    assert task.items() >= {"name": "till", "max_turns": 10, "size": 10, "machines": ["vm"]}.items()
    opened = await call("post", "/sessions", 201, task="till", seed=4)
    id, (image,) = opened["id"], opened["observation"]["images"]
    assert (opened["observation"]["text"], opened["reply_prefix"]) == ("Till 4 \u00e9\ud800", "I") and len(id) >= 32
    picture = PIL.Image.open(io.BytesIO(base64.b64decode(image["png"], validate=True)))
    assert (picture.format, picture.size, picture.getpixel((0, 0))) == ("PNG", (3, 2), (255, 0, 0))
    assert (await call("post", "/sessions/{id}/step", 200, id, turn=1, reply="\u5317"))["stop"] is None
    assert (await call("post", "/sessions/{id}/step", 200, id, turn=2, reply="win"))["stop"] == "done"
    assert (await call("post", "/sessions/{id}/step", 409, id, turn=3, reply="more"))["error"] == "ended"
    score = await call("post", "/sessions/{id}/finish", 200, id)
    assert (score["reward"], score["success"], score["turns"], score["final"]["reward"]) == (2.5, True, 2, 0.5)
    await until(lambda: proxy.machine.clean == [True])
    assert await call("post", "/sessions/{id}/finish", 200, id) == score
    assert (await call("get", "/sessions/{id}", 200, id))["finished"]
    assert (await proxy.delete(f"/sessions/{id}")).status_code == 204
    assert (await call("get", "/sessions/{id}", 404, id))["error"] == "no_session"
    assert Till.log == ["reset", "\u5317", "win", "finish", "close"]
    assert [error(await proxy.get(page))[0] for page in ("/", "/docs", "/redoc")] == [404] * 3


async def test_components_and_earlier_messages_reach_the_client(start):
    proxy, episode, env = await start(), few_shot_episode(1.0), AsyncMock()
    env.reset.return_value, env.finish.return_value = episode.opening, episode.final
    env.step.side_effect = [turn.outcome for turn in episode.turns]
    proxy.machine.open = AsyncMock(return_value=env)
    opened = (await proxy.post("/sessions", json={"task": "till"})).json()
    question, answer = opened["observation"]["earlier"]
    assert (question["text"], answer["role"], opened["observation"]["text"]) == (
        "Which colour?",
        "assistant",
        "And this?",
    )
    assert base64.b64decode(question["images"][0]["png"]) == PICTURES[0].png
    session = f"/sessions/{opened['id']}"
    first, _, again = [(await proxy.step(session, turn, "go")).json() for turn in (1, 2, 2)]
    assert (first["components"], first["observation"]["earlier"][0]["role"]) == ({"calls": 2}, "tool")
    assert (again["components"], again["repeated"]) == ({"calls": 0.5}, True)
    score = (await proxy.post(f"{session}/finish")).json()
    assert (score["components"], score["final"]["components"]) == (episode.components, episode.final.components)


async def test_the_client_in_the_manual_wins_the_corridor(start, tmp_path, monkeypatch):
    write_files("guides/own-environment.md", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_envs", raising=False)
    try:
        proxy = await start("corridor", env="my_envs:Corridor")
        (client,), names = blocks("reference/http.md", "python"), {}
        await asyncio.to_thread(exec, client.replace(":8700", f":{proxy.base_url.port}"), names)
    finally:
        sys.modules.pop("my_envs", None)
        find_env.cache_clear()
    assert (names["score"]["reward"], names["score"]["success"], proxy.machine.clean) == (1, True, [True])


@pytest.mark.parametrize(
    ("keys", "stop"), [({"max_turns": 1}, "turn_limit"), ({"timeouts": {"episode": 1e-9}}, "time_limit")]
)
async def test_the_limits_of_the_task_hold(start, keys, stop):
    session = await (proxy := await start(**keys)).open()
    assert (await proxy.step(session, 1, "go")).json()["stop"] == stop
    assert error(await proxy.step(session, 2, "on")) == (409, "ended")
    assert (await proxy.post(f"{session}/finish")).json().items() >= {"reward": 1.5, "stop": stop}.items()


async def test_no_action_runs_twice_whether_steps_race_repeat_or_lose_their_answer(start):
    session = await (proxy := await start()).open()
    Till.held.add("pay")
    lost = asyncio.create_task(proxy.step(session, 1, "pay"))
    await until(lambda: "pay" in Till.log)
    lost.cancel()
    twins = asyncio.gather(*(proxy.step(session, 1, "pay") for _ in range(3)))
    for rival in proxy.step(session, 1, "other"), proxy.step(session, 2, "pay"), proxy.post(f"{session}/finish"):
        assert error(await rival) == (409, "in_progress")
    Till.held.clear()
    assert [(one.json()["reward"], one.json()["repeated"]) for one in await twins] == [(1, True)] * 3
    assert not (await proxy.step(session, 2, "pay")).json()["repeated"]
    for turn, reply in (1, "pay"), (2, "other"), (4, "pay"):
        assert error(await proxy.step(session, turn, reply)) == (409, "wrong_turn")
    assert Till.log == ["reset", "pay", "pay"]


@pytest.mark.parametrize(
    ("reply", "code"), [("fault", "fault"), ("nan", "fault"), ("crash", "crash"), ("hang", "timeout")]
)
async def test_a_fault_is_an_error_for_good_and_frees_the_machine(start, reply, code):
    session = await (proxy := await start(on_crash="fail", timeouts={"step": 0.1 if reply == "hang" else 60})).open()
    Till.held.add("hang")
    assert error(await proxy.step(session, 1, reply)) == (502, code)
    await until(lambda: proxy.machine.clean == [False])
    for later in proxy.step(session, 1, reply), proxy.step(session, 2, "go"), proxy.post(f"{session}/finish"):
        assert error(await later) == (502, code)
    assert error(await proxy.get(session)) == (502, code) and Till.log == ["reset", reply, "close"]


async def test_a_failed_reset_leaves_no_session(start):
    proxy = await start()
    assert error(await proxy.post("/sessions", json={"task": "till", "seed": 9})) == (502, "fault")
    await until(lambda: not proxy.sessions._open)
    assert Till.log == ["reset", "close"] and not proxy.machine.lock.locked()


@pytest.mark.slow
async def test_an_abandoned_session_expires_but_not_during_a_call(start):
    Till.held.add("slow")
    session = await (proxy := await start(idle=0.4)).open()
    stepping, following = asyncio.create_task(proxy.step(session, 1, "slow")), asyncio.create_task(proxy.open())
    await asyncio.sleep(0.5)
    Till.held.clear()
    assert (await stepping).status_code == 200 and (await proxy.get(session)).status_code == 200
    assert await following != session
    assert Till.log == ["reset", "slow", "close", "reset"] and proxy.machine.clean == [True]
    assert error(await proxy.step(session, 2, "go")) == (404, "no_session")


@pytest.mark.slow
async def test_polling_keeps_a_session_only_within_its_time_limit(start):
    proxy = await start(idle=0.4, timeouts={"episode": 0.3})
    began = asyncio.get_running_loop().time()
    session = await proxy.open()
    async with asyncio.timeout(30):
        while (await proxy.get(session)).status_code == 200:
            await asyncio.sleep(0.03)
    assert asyncio.get_running_loop().time() - began > 0.65


async def test_a_client_that_leaves_or_tires_gives_up_its_place(start):
    first = await (proxy := await start()).open()
    assert error(await proxy.post("/sessions", json={"task": "till", "wait": 0.02})) == (503, "busy")
    leaving = asyncio.create_task(proxy.open())
    await until(lambda: proxy.machine.waiting == 1)
    leaving.cancel()
    await until(lambda: proxy.machine.waiting == 0)
    await proxy.delete(first)
    assert Till.log == ["reset", "close"] and not proxy.machine.lock.locked()


async def test_max_concurrent_holds(start):
    await (proxy := await start(max_concurrent=1)).open()
    proxy.machine.lock.release()
    assert error(await proxy.post("/sessions", json={"task": "till", "wait": 0.02})) == (503, "busy")
    await proxy.machine.lock.acquire()


@pytest.mark.parametrize("call", ["reset", "step"])
async def test_leaving_during_a_call_lets_it_end_so_that_the_machine_is_clean(start, call):
    proxy = await start()
    Till.held.add(call)
    session = await proxy.open() if call == "step" else None
    request = asyncio.create_task(proxy.step(session, 1, "step") if session else proxy.open())
    await until(lambda: call in Till.log)
    closing = asyncio.create_task(proxy.delete(session)) if session else request.cancel()
    await until(lambda: all(session.leaving for session in proxy.sessions._open.values()))
    Till.held.clear()
    await until(lambda: proxy.machine.clean == [True])
    assert not session or ((await request).status_code, (await closing).status_code) == (200, 204)


async def test_stopping_answers_every_request_and_closes_every_session(start):
    session = await (proxy := await start()).open()
    Till.held.add("hang")
    requests = asyncio.gather(proxy.step(session, 1, "hang"), proxy.post("/sessions", json={"task": "till"}))
    await until(lambda: "hang" in Till.log and proxy.machine.waiting)
    await proxy.sessions.stop(0.01, 5)
    late = await proxy.post("/sessions", json={"task": "till"})
    assert [error(one) for one in (*await requests, late)] == [(503, "closed")] * 3
    assert Till.log == ["reset", "hang", "close"]


async def test_bad_requests_are_refused_briefly_and_run_nothing(start):
    session = await (proxy := await start()).open()
    for path, body, expected in [
        ("/sessions", '{"task": "tilt"}', (404, "no_task")),
        ("/sessions", '{"task": "till", "seed": 10}', (422, "invalid")),
        ("/sessions", '{"task": "till", "seed": -1}', (422, "invalid")),
        ("/sessions", '{"task": "till", "wait": NaN}', (422, "invalid")),
        ("/sessions", '{"task": "till", "config": {}}', (422, "invalid")),
        ("/sessions", "", (422, "invalid")),
        ("/sessions", "{", (422, "invalid")),
        ("/sessions", "[" * 100_000, (400, "bad_request")),
        ("/sessions/guess/step", '{"turn": 1, "reply": "go"}', (404, "no_session")),
        (f"{session}/step", json.dumps({"reply": "go" * 1000}), (422, "invalid")),
        (f"{session}/step", '{"turn": true, "reply": "go"}', (422, "invalid")),
        (f"{session}/step", '{"turn": 1, "reply": "\\ud800"}', (422, "invalid")),
    ]:
        response = await proxy.post(path, content=body, headers={"Content-Type": "application/json"})
        assert error(response) == expected and len(response.text) < 300
    assert Till.log == ["reset"]


async def test_a_large_or_slow_body_is_refused_without_waiting_for_its_end(start, monkeypatch):
    session = await (proxy := await start()).open()

    async def status_after(header, body):
        reader, writer = await asyncio.open_connection("127.0.0.1", proxy.base_url.port)
        writer.write(f"POST {session}/step HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode() + body)
        line = await asyncio.wait_for(reader.readline(), 20)
        writer.close()
        return int(line.split()[1])

    assert await status_after(f"Content-Length: {MAX_BODY_BYTES + 1}", b"") == 413
    assert await status_after("Transfer-Encoding: chunked", (b"10000\r\n" + b" " * 2**16 + b"\r\n") * 17) == 413
    assert error(await proxy.step(session, 1, "x" * 4 * MAX_BODY_BYTES)) == (413, "too_large")
    assert (await proxy.step(session, 1, "x" * (MAX_BODY_BYTES - 100))).status_code == 200
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.02)
    assert await status_after("Content-Length: 10", b"{") == 408


async def test_web_pages_are_kept_out_on_loopback(start):
    proxy, body = await start(), '{"task": "till"}'
    for headers, expected in [
        ({"Content-Type": "application/json", "Host": "rebound.example:8700"}, (403, "forbidden")),
        ({"Content-Type": "application/json", "Host": "127.0.0.1.example"}, (403, "forbidden")),
        ({"Content-Type": "application/json", "Origin": "https://page.example"}, (403, "forbidden")),
        ({"Content-Type": "text/plain"}, (415, "not_json")),
        ({}, (415, "not_json")),
    ]:
        assert error(await proxy.post("/sessions", content=body, headers=headers)) == expected
    assert not Till.log
    for host in "localhost", "LOCALHOST:1", "[::1]:8700", "[::1]":
        assert (await proxy.get("/tasks", headers={"Host": host})).status_code == 200


async def test_a_token_guards_every_path(start):
    proxy = await start(token=TOKEN)
    for path in "/tasks", "/openapi.json", "/sessions/x":
        for value in b"Basic " + TOKEN.encode(), b"Bearer", b"Bearer " + TOKEN[:-1].encode(), b"Bearer \xe9":
            assert error(await proxy.get(path, headers={"Authorization": value})) == (401, "unauthorized")
    assert (await proxy.get("/tasks")).headers["WWW-Authenticate"] == "Bearer"
    document = await proxy.get("/openapi.json", headers={"Authorization": f"Bearer {TOKEN}"})
    assert document.json()["paths"]["/tasks"]["get"]["security"] and TOKEN not in document.text


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "gpu-box.example"])
def test_any_host_but_loopback_needs_a_token_which_leaves_the_variables(host, monkeypatch):
    """`proxy_access` opens no socket."""
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(InputError, match="needs a token"):
        proxy_access(host)
    monkeypatch.setenv(TOKEN_VARIABLE, "short")
    with pytest.raises(InputError, match="16 or more"):
        proxy_access(host)
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    access = proxy_access(host)
    assert access.token == TOKEN and TOKEN not in repr(access) and TOKEN_VARIABLE not in os.environ


def test_the_command_refuses_such_a_host_before_it_listens(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(Access, "listen", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(InputError, match="needs a token"):
        proxy_command(host="0.0.0.0")


def test_a_port_that_is_taken_is_bad_input():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="already in use"):
        proxy_access("localhost").listen(taken.getsockname()[1])
