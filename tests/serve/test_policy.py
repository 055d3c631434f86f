import asyncio
import threading

import pytest

from rollmesh.config import load_config
from rollmesh.engines.scripted import ScriptedEngine
from rollmesh.errors import Fault
from rollmesh.models.info import stand_in_model
from rollmesh.serve import policy
from rollmesh.types import Request


async def test_an_engine_that_hangs_fails_the_health_check(monkeypatch):
    entered, released, step = threading.Event(), threading.Event(), ScriptedEngine.step
    monkeypatch.setattr(ScriptedEngine, "step", lambda self: (entered.set(), released.wait(), step(self))[-1])
    monkeypatch.setattr(policy, "keep_replica_on_loopback", lambda: None)
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "")  # so that the replica's own values are undone afterwards
    config = load_config(["dry_run"])
    replica = policy.Policy(
        config.engine, stand_in_model(config.model), policy.ReplicaPlacement("Policy", 1), None, "", 0.01
    )
    await replica.ready()
    await asyncio.sleep(0.02)
    await replica.check_health()  # being idle is no hang

    reply = asyncio.create_task(replica.handle_one(Request((1,), 1, 1.0, 0)))
    await asyncio.to_thread(entered.wait)
    await asyncio.sleep(0.02)
    with pytest.raises(Fault, match="no progress"):
        await replica.check_health()
    released.set()
    await reply
