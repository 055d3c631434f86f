"""A request that is given up leaves the engine, by way of the batched calls that carried it there."""

import asyncio
import time
from types import SimpleNamespace

import httpx
import pytest

from rollmesh.config import load_config
from rollmesh.engines.deterministic import OneAtATime
from rollmesh.errors import Fault
from rollmesh.models.info import stand_in_model
from rollmesh.rollout.render import Renderer
from rollmesh.serve import policy
from rollmesh.serve.aborts import Abort, Abortable, Ticketed
from rollmesh.serve.api.chat import chat_app
from rollmesh.types import Completion, Request
from rollmesh.web.server import Access, serving, url_of

CONFIG = load_config(["dry_run"])
MODEL = stand_in_model(CONFIG.model)


class Endless:
    """An engine as the release knew them. It finishes a request only once its seed is in `ending`."""

    def __init__(self):
        self.flying, self.ending = {}, set()

    def add(self, key, request):
        self.flying[key] = request.seed

    def step(self):
        time.sleep(0.001)
        ended = [key for key, seed in self.flying.items() if seed in self.ending]
        return {key: Completion((self.flying.pop(key),), (0.0,)) for key in ended}

    def forget(self):
        pass

    async def holds(self, *seeds):
        async with asyncio.timeout(60):
            while sorted(self.flying.copy().values()) != list(seeds):
                await asyncio.sleep(0.001)


class Aborting(Endless):
    def abort(self, key):
        del self.flying[key]
        return True


@pytest.fixture
def connect(monkeypatch):
    """Makes a client of a replica around an engine. Only Serve's handle between them is left out."""
    monkeypatch.setattr(policy, "keep_replica_on_loopback", lambda: None)
    monkeypatch.setattr(policy, "streaming", lambda replica: replica.handle)
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "")  # so that the replica's own values are undone afterwards
    replicas = []

    def connect(engine, timeout=600):
        monkeypatch.setattr(policy, "create_engine", lambda *_: engine)
        replicas.append(policy.Policy(CONFIG.engine, MODEL, policy.ReplicaPlacement("Policy", 1), None, "", 600))
        return policy.PolicyClient([SimpleNamespace(deployment_name="Policy", handle=replicas[-1].handle)], timeout)

    yield connect
    for replica in replicas:
        replica._runner.stop()


def ask(client, *seeds):
    return [asyncio.create_task(client.sample(Request((1,), 9, 1.0, seed))) for seed in seeds]


async def test_a_cancelled_request_leaves_the_engine_and_those_that_travelled_with_it_stay(connect):
    first, second = ask(connect(engine := Aborting()), 1, 2)
    await engine.holds(1, 2)
    first.cancel()
    await engine.holds(2)
    engine.ending.add(2)
    assert (await second).ids == (2,)


async def test_a_request_that_times_out_leaves_the_engine(connect):
    engine = Aborting()
    client = connect(engine, timeout=0.02)
    with pytest.raises(Fault, match="gave no reply"):
        await ask(client, 1)[0]
    client._timeout = 600
    (later,) = ask(client, 2)
    await engine.holds(2)
    later.cancel()
    await engine.holds()


async def test_a_client_that_hangs_up_ends_its_request_in_the_engine(connect):
    engine, access = Aborting(), Access()
    app = chat_app(connect(engine), Renderer(MODEL), access, lambda: asyncio.sleep(0, []))
    with access.listen(0) as listener:
        async with serving(app, listener), httpx.AsyncClient(timeout=None, trust_env=False) as http:
            body = {"messages": [{"role": "user", "content": "A"}]}
            asking = asyncio.create_task(http.post(f"{url_of(listener)}/v1/chat/completions", json=body))
            while not (engine.flying or asking.done()):
                await asyncio.sleep(0.001)
            assert asking.cancel()
            await engine.holds()


async def test_one_request_at_a_time_skips_those_that_are_given_up(connect):
    engine = Aborting()
    running, waiting, kept = ask(connect(OneAtATime(engine)), 1, 2, 3)
    await engine.holds(1)
    waiting.cancel()
    running.cancel()
    await engine.holds(3)
    engine.ending.add(3)
    assert (await kept).ids == (3,)


@pytest.mark.parametrize("wrap", [lambda engine: engine, OneAtATime], ids=["plain", "one at a time"])
async def test_an_engine_without_abort_finishes_the_request_and_goes_on(connect, wrap):
    engine = Endless()
    client = connect(wrap(engine))
    (given_up,) = ask(client, 1)
    await engine.holds(1)
    given_up.cancel()
    await asyncio.sleep(0.02)
    engine.ending |= {1, 2}
    assert (await ask(client, 2)[0]).ids == (2,)
    await engine.holds()


async def test_an_abort_may_overtake_its_call():
    handle = Abortable(lambda call: asyncio.sleep(0, call))
    await handle(Abort(1))
    assert [await handle(Ticketed(ticket, "sampled")) for ticket in (1, 2)] == [None, "sampled"]
