"""Client, EnvProxy and a Session's episodes in one process, joined by the real socket."""

import asyncio
import os
import pickle
import socket
import time
from types import SimpleNamespace
from typing import ClassVar, get_args

import pytest

from rollmesh import Env, Observation, Outcome
from rollmesh.actors import messages, session
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.data.stamps import stamps_of
from rollmesh.errors import Fault, RunError, SessionLost
from rollmesh.old_names.session_calls import to_session
from rollmesh.rollout.collect import Collection
from rollmesh.serve import env_proxy, session_pool, session_process
from rollmesh.types import Progress, Transcript
from rollmesh.utils.frames import FrameBuffer
from tests.support.agents import AgentRig, Impatient, ask_again, fan_out
from tests.support.rig import Rig, configure

TASKS = {"echo": Task(env=f"{__name__}:Echo"), "blocks": Task(env=f"{__name__}:Blocks")}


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


class Blocks(Echo):
    def step(self, reply):
        time.sleep(0.02)
        return Outcome(Observation(reply))


class Actor:
    """Stands in for Ray's handle to a Session, and notes each message."""

    def __init__(self, data=None):
        self.trips, self.killed = [], False
        self._episodes = session.Episodes(TASKS, data or {}, "")
        handle = self._episodes.handle
        self._episodes.handle = lambda message: self.trips.append(type(message)) or handle(message)
        for name in ("identify", "listen", "serve"):
            setattr(self, name, SimpleNamespace(remote=getattr(self, f"_{name}")))

    async def _identify(self):
        return SimpleNamespace(pid=os.getpid(), kill=lambda: None)

    async def _listen(self, path):
        self._listener = socket.create_server(path, family=socket.AF_UNIX)

    async def _serve(self):
        with self._listener:
            self.connection, _ = self._listener.accept()
        await self._episodes.serve(self.connection)


class Handle:
    """Stands in for Ray's handle to the deployment. It pickles each message, and notes each round trip."""

    def __init__(self, target):
        self.trips = []
        self._target = target
        self.handle_one = SimpleNamespace(remote=self._handle_one)

    def options(self, method_name, stream=False):
        return SimpleNamespace(remote=self._handle) if stream else self.handle_one

    def _handle(self, calls):
        self.trips += map(type, calls)
        return self._target.handle(pickle.loads(pickle.dumps(calls)))

    async def _handle_one(self, call):
        self.trips.append(type(call))
        return await self._target.handle_one(pickle.loads(pickle.dumps(call)))


@pytest.fixture
def actor(monkeypatch):
    monkeypatch.setattr(session_process.ray, "kill", lambda actor: setattr(actor, "killed", True))
    Echo.log.clear()
    return Actor()


@pytest.fixture
def proxy(monkeypatch, tmp_path, actor):
    for name in ("keep_replica_on_loopback", "log_to", "collect_rarely", "Meter"):
        monkeypatch.setattr(env_proxy, name, lambda *_: None)
    monkeypatch.setattr(env_proxy.os, "cpu_count", lambda: 2)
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


async def played_through(proxy, rig, monkeypatch):
    monkeypatch.setitem(TASKS, "walk", rig.config.tasks["walk"])
    proxy._target._needs["walk"] = []
    rig.collection = Collection(TASKS, env_proxy.EnvProxyClient(proxy, TASKS, fused=True), rig, rig.renderer, 0)
    return await asyncio.wait_for(rig.group(), 60)


@pytest.mark.slow
async def test_an_agent_that_gives_up_on_a_request_aborts_it(proxy, actor, monkeypatch):
    (episode,) = (await played_through(proxy, rig := Impatient(ask_again), monkeypatch)).episodes
    assert (rig.aborted, len(episode.calls), len(episode.turns), episode.reward) == (True, 1, 1, 1)


@pytest.mark.slow
async def test_an_agent_that_ends_during_a_request_aborts_it_and_is_not_scored(proxy, monkeypatch):
    group = await played_through(proxy, rig := Impatient(lambda *_: asyncio.sleep(0, 1)), monkeypatch)
    assert rig.aborted and not group.episodes and "stopped waiting for its last reply" in group.faults[0]


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
async def test_a_watch_ends_with_its_step_or_its_session_and_leaves_the_slot_clean(proxy, actor, monkeypatch, fails):
    async def watched():
        slots.append(next(iter(proxy._target._open.values())).acquiring.result())
        while actor.trips.count(messages.Watch) < len(slots):
            await asyncio.sleep(0.001)
        if fails:
            raise Fault("the Policy died")

    slots, rig = [], AgentRig(fan_out, "tasks.walk.max_turns=4").trouble("generate", watched)
    group = await played_through(proxy, rig, monkeypatch)
    assert [len(episode.turns) for episode in group.episodes] == ([] if fails else [4])
    assert actor.trips.count(messages.Watch) == (1 if fails else 4)
    assert slots[0].clean and not slots[0].process._unanswered


async def test_an_environment_that_is_no_agent_is_not_watched(proxy, monkeypatch):
    rig = Rig(configure()).trouble("generate", lambda: asyncio.sleep(0.005))
    await played_through(proxy, rig, monkeypatch)
    assert proxy.trips == [messages.Reset, messages.Step, messages.Step, messages.Finish]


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

    host = session_pool.Place(host=session_pool.Host(Actor())).host
    assert (await host.call("label", 5, "reset", "id", "echo", None, 8)).observation.text == "seed 8"
    assert await host.wait("label", 5, 5, "close", "id") is True
    machine = Machine(name="vm")
    assert to_session(("acquire", "echo", machine, "ticket")) == messages.AcquireMachine("echo", machine, "ticket")


def test_a_session_answers_the_calls_of_the_first_release_without_a_socket(monkeypatch, tmp_path):
    monkeypatch.setattr(session, "log_to", lambda *_: None)
    actor = session.Session.__ray_actor_class__(TASKS, SimpleNamespace(enter=lambda: None, data={}), str(tmp_path))
    assert dict(actor.handle_one(("reset", "id", "echo", None, 8)))[0].observation.text == "seed 8"
    (answers,) = actor.handle([("step", "id", "hello")])
    assert dict(answers)[0].observation.text == "hello"
    actor._runner.close()


async def play(slot, task, name="id"):
    await slot.process.send("reset", 5, messages.CreateEnv(task, None, messages.Reset(name, 0)))
    await slot.process.send("step", 5, messages.Step(name, "hello"))
    slot.clean = await slot.process.send("close", 5, messages.CloseEnv(name))
    return slot.process


@pytest.mark.parametrize(("task", "processes"), [("echo", 1), ("blocks", 4)])
async def test_a_task_that_is_found_to_block_gets_a_process_for_each_episode(actor, monkeypatch, task, processes):
    monkeypatch.setattr(session, "BLOCKED_SECONDS", 0.019 if task == "blocks" else 1)
    monkeypatch.setattr(session_pool, "_copies_that_fit", lambda _: 4)
    pool = session_pool.SessionPool(lambda: session_process.SessionProcess(Actor()), 1)

    async def episode(number):
        async with pool.pooled(task) as slot:
            return await play(slot, task, str(number))

    assert len(set(await asyncio.gather(*map(episode, range(3))))) == 1
    assert len(set(await asyncio.gather(*map(episode, range(6))))) == processes


@pytest.mark.parametrize(
    ("task", "call", "writes"),
    [
        ("echo", lambda name: messages.Step(name, "hello"), 1),
        ("blocks", lambda name: messages.Step(name, "hello"), 4),
        ("echo", lambda name: messages.Step("closed", "hello"), 4),
        ("echo", messages.Finish, 4),
    ],
    ids=["quick steps", "blocking steps", "faults", "final scores"],
)
async def test_only_quick_steps_are_answered_together(actor, monkeypatch, task, call, writes):
    written = []

    def watched(writer):
        return FrameBuffer(SimpleNamespace(write=lambda content: written.append(content) or writer.write(content)))

    monkeypatch.setattr(session, "FrameBuffer", watched)
    monkeypatch.setattr(session, "QUICK_SECONDS", 0.019 if task == "blocks" else 60)
    process = session_process.SessionProcess(actor)
    for name in "abcd":
        await process.send("reset", 5, messages.CreateEnv(task, None, messages.Reset(name, 0)))
    written.clear()
    await asyncio.gather(*(process.send("call", 5, call(name)) for name in "abcd"), return_exceptions=True)
    assert sum(map(bool, written)) == writes


@pytest.mark.parametrize(("retry", "processes"), [(False, 3), (True, 1)])
async def test_an_isolated_task_never_gets_a_process_twice(actor, retry, processes):
    pool, used = session_pool.SessionPool(lambda: session_process.SessionProcess(Actor()), 0), set()
    for _ in range(3):
        async with pool.isolated("echo", retry) as slot:
            used.add(await play(slot, "echo"))
    assert len(used) == processes
    assert [process.alive for process in used] == [retry] * processes


async def test_a_process_that_would_read_an_edited_file_stops_the_run(actor, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text("a")
    early, late = (session_pool.Slot(session_process.SessionProcess(Actor({"echo": stamps_of([file])}))) for _ in "12")
    await play(early, "echo")
    file.write_text("ab")
    await play(early, "echo")
    with pytest.raises(RunError, match=r"rows\.jsonl has changed since the run started"):
        await play(late, "echo")


async def test_a_session_whose_socket_closes_is_lost_and_ended(actor):
    process = session_process.SessionProcess(actor)
    await process.load("echo")
    actor.connection.shutdown(socket.SHUT_RDWR)
    with pytest.raises(SessionLost, match="ping: its process is gone"):
        await process.send("ping", 5, messages.Ping())
    assert (process.alive, actor.killed) == (False, True)


def test_every_message_has_a_receiver():
    assert set(messages.RemoteCall.__subclasses__()) == {*get_args(messages.ToProxy), *get_args(messages.ToSession)}
