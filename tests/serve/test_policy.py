import asyncio
import os
import threading

import pytest
import torch

from rollmesh.config import load_config
from rollmesh.engines.scripted import ScriptedEngine
from rollmesh.errors import Fault, RunError
from rollmesh.models.info import stand_in_model
from rollmesh.serve import policy
from rollmesh.types import Request

REQUEST = Request((1,), 1, 1.0, 0)


@pytest.fixture
def make_replica(monkeypatch):
    monkeypatch.setattr(policy, "keep_replica_on_loopback", lambda: None)
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "")  # so that the replica's own values are undone afterwards
    config = load_config(["dry_run"])

    def make(devices=()):
        site = policy.ReplicaPlacement("Policy", 1, devices=devices)
        return policy.Policy(config.engine, stand_in_model(config.model), site, None, "", 0.01)

    return make


def find_the_gpu_taken(*_):
    raise ValueError("Free memory on device cuda:0 is less than desired")


async def test_a_replica_that_restarts_during_an_update_waits_for_its_turn(make_replica, monkeypatch):
    with monkeypatch.context() as during_the_update:
        during_the_update.setattr(policy, "create_engine", find_the_gpu_taken)
        replica = make_replica(devices=("0",))
        await replica.sleep()
        await replica.check_health()
    assert (await replica._sample(REQUEST)).ids


async def test_a_replica_that_fails_to_start_again_is_replaced(make_replica, monkeypatch):
    monkeypatch.setattr(policy, "create_engine", find_the_gpu_taken)
    replica = make_replica(devices=("0",))
    with pytest.raises(Fault, match="Free memory"):
        await replica._sample(REQUEST)
    with pytest.raises(Fault, match="Free memory"):
        await replica.check_health()


async def test_a_failure_at_the_first_start_ends_the_run(make_replica, monkeypatch):
    monkeypatch.setattr(policy, "create_engine", find_the_gpu_taken)
    with pytest.raises(RunError, match="the engine did not start: ValueError: Free memory"):
        await make_replica(devices=("0",)).ready()


async def test_an_engine_that_hangs_fails_the_health_check(make_replica, monkeypatch):
    entered, released, step = threading.Event(), threading.Event(), ScriptedEngine.step
    monkeypatch.setattr(ScriptedEngine, "step", lambda self: (entered.set(), released.wait(), step(self))[-1])
    replica = make_replica()
    await replica.ready()
    await asyncio.sleep(0.02)
    await replica.check_health()  # being idle is no hang

    reply = asyncio.create_task(replica.handle_one(REQUEST))
    await asyncio.to_thread(entered.wait)
    await asyncio.sleep(0.02)
    with pytest.raises(Fault, match="no progress"):
        await replica.check_health()
    released.set()
    await reply


@pytest.mark.parametrize(("is_real", "expected"), [(True, None), (False, "1")])
def test_on_a_real_gpu_the_engine_finds_no_number_of_threads_to_obey(monkeypatch, is_real, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_real)
    monkeypatch.setattr(policy, "create_engine", lambda *_: os.environ.get("OMP_NUM_THREADS"))
    assert policy._create(load_config().engine, None, policy.ReplicaPlacement("Policy", 1, gpus=1)) == expected
