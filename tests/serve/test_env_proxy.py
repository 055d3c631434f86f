"""Client, EnvProxy and Session in one process. Every message is pickled on its way, as Ray would."""

import pickle
from types import SimpleNamespace
from typing import ClassVar, get_args

import pytest

from rollmesh import Env, Observation, Outcome
from rollmesh.actors import messages, session
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.errors import Fault
from rollmesh.old_names.session_calls import to_session
from rollmesh.serve import env_proxy, session_pool
from rollmesh.types import Progress, Transcript

TASKS = {"echo": Task(env=f"{__name__}:Echo")}


class Echo(Env):
    log: ClassVar[list[str]] = []

    async def reset(self, seed):
        return Observation(f"seed {seed}")

    async def step(self, reply):
        return Outcome(Observation(reply))

    async def finish(self):
        return Outcome(Observation(""), reward=1)

    async def close(self):
        self.log.append("close")


class Handle:
    """Stands in for Ray's handle to an actor or a deployment, and notes each round trip."""

    def __init__(self, target):
        self.trips = []
        self._target = target
        self.identify = SimpleNamespace(remote=self._identify)
        self.handle_one = SimpleNamespace(remote=self._handle_one)

    def options(self, method_name, stream=False):
        return self.handle_one

    async def _identify(self):
        return None

    async def _handle_one(self, call):
        self.trips.append(type(call))
        return await self._target.handle_one(pickle.loads(pickle.dumps(call)))


@pytest.fixture
def actor(monkeypatch, tmp_path):
    monkeypatch.setattr(session, "log_to", lambda *_: None)
    Echo.log.clear()
    kind = session.Session.__ray_actor_class__
    return Handle(kind(TASKS, SimpleNamespace(enter=lambda: None), str(tmp_path)))


@pytest.fixture
def proxy(monkeypatch, tmp_path, actor):
    for name in ("keep_replica_on_loopback", "log_to", "collect_rarely", "Meter"):
        monkeypatch.setattr(env_proxy, name, lambda *_: None)
    monkeypatch.setattr(env_proxy, "get_replica_context", lambda: SimpleNamespace(app_name="app"))
    monkeypatch.setattr(env_proxy.EnvProxy, "_start_process", lambda _: session_pool.SessionProcess(actor))
    return Handle(env_proxy.EnvProxy(TASKS, {"echo": []}, [None], str(tmp_path), False, []))


@pytest.mark.parametrize(
    ("fused", "trips"),
    [
        (True, [messages.Reset, messages.Step, messages.Finish]),
        (False, [messages.Open, messages.Reset, messages.Step, messages.Finish, messages.Close]),
    ],
)
async def test_an_episode_takes_these_round_trips(proxy, actor, fused, trips):
    episode = await env_proxy.EnvProxyClient(proxy, TASKS, fused).open("echo", False)
    assert (await episode.reset(7, Progress())).observation.text == "seed 7"
    assert (await episode.step("hello")).observation.text == "hello"
    assert (await episode.finish()).reward == 1
    assert Echo.log == (["close"] if fused else [])
    await episode.close()
    assert (proxy.trips, Echo.log) == (trips, ["close"])
    assert actor.trips == [messages.LoadEnv, messages.CreateEnv, messages.Step, messages.Finish, messages.CloseEnv]
    with pytest.raises(Fault, match="no such session"):
        await episode.step("again")


async def test_a_fused_session_scores_a_group(proxy):
    scorer = await env_proxy.EnvProxyClient(proxy, TASKS, fused=True).open("echo", False)
    (final,) = await scorer.score_group(7, [Transcript((), Outcome(Observation(""), reward=3), ())])
    await scorer.close()
    assert (final.reward, Echo.log) == (3, ["close"])


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ([("open", "id", "echo", False), ("reset", "id", 7)], [("finish", "id"), ("close", "id")]),
        ([("begin", "id", "echo", False, 7)], [("end", "id")]),
    ],
)
async def test_the_proxy_takes_the_tuples_of_the_first_release(proxy, start, end):
    async def ask(call):
        return dict(await proxy.handle_one.remote(call))[0]

    assert [await ask(call) for call in start][-1].observation.text == "seed 7"
    assert await ask(("keep", {"id"})) is None
    assert (await ask(("step", "id", "hello"))).observation.text == "hello"
    finished, *_ = [await ask(call) for call in end]
    assert (finished.reward, Echo.log) == (1, ["close"])


async def test_the_methods_of_the_first_release_take_an_operation_by_name(proxy, actor):
    episode = await env_proxy.EnvProxyClient(proxy, TASKS, brisk=False).open("echo", False)
    assert (await episode.call("reset", 5, 7)).observation.text == "seed 7"

    host = session_pool.Place(host=session_pool.Host(actor)).host
    assert (await host.call("label", 5, "reset", "id", "echo", None, 8)).observation.text == "seed 8"
    assert dict(await actor.handle_one.remote(("step", "id", "hello")))[0].observation.text == "hello"
    assert await host.wait("label", 5, 5, "close", "id") is True
    machine = Machine(name="vm")
    assert to_session(("acquire", "echo", machine, "ticket")) == messages.AcquireMachine("echo", machine, "ticket")


def test_every_message_has_a_receiver():
    assert set(messages.RemoteCall.__subclasses__()) == {*get_args(messages.ToProxy), *get_args(messages.ToSession)}
