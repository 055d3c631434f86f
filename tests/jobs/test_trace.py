import asyncio
from collections import Counter

import pytest

from rollmesh.errors import EnvFault, Outage
from rollmesh.store.files import read_lines
from rollmesh.store.trace import write_trace
from rollmesh.utils import tracing
from rollmesh.utils.batched_rpc import BatchedRpc, answer
from tests.support.rig import Counter as Learner
from tests.support.rig import Rig, configure, first
from tests.support.terminal import rollmesh
from tests.support.traces import slices_by_process


@pytest.fixture
async def run(tmp_path):
    rig = Rig(configure(f"run.dir={tmp_path}/run", "run.steps=3", "rollout.n=4"))
    await rig.trouble("step", EnvFault("down"), first(1)).trouble("step", lambda: asyncio.sleep(0.002)).train()
    return tmp_path / "run"


def counts(path, role):
    found = slices_by_process(path)
    return Counter(one["name"] for name in found if name.startswith(role) for one in found[name])


@pytest.mark.slow
def test_a_trace_has_every_step_episode_and_fault_even_after_a_torn_line(run, tmp_path):
    phases = run / "traces" / "driver.jsonl"
    phases.write_text('{"name": "upd\n' + phases.read_text() + '{"name": "coll')
    assert rollmesh(tmp_path, "trace", str(run), "--out", str(out := tmp_path / "all.json"))[0] == 0
    assert counts(out, "driver")["collect"] == 3
    assert counts(out, "episodes").items() >= {"episode of walk": 12, "fault of walk": 1, "scoring": 12}.items()
    assert rollmesh(tmp_path, "trace", str(run), "--steps", "2-3", "--out", str(out := tmp_path / "some.json"))[0] == 0
    assert (counts(out, "driver")["collect"], counts(out, "episodes")["episode of walk"]) == (2, 8)


async def test_a_step_has_its_episodes_although_they_were_played_ahead(tmp_path):
    rig, learner = Rig(configure(f"run.dir={tmp_path}/run", "run.steps=3", "rollout.max_staleness=2")), Learner()
    rig.collection.probe = lambda request: asyncio.sleep(0, [])
    learner.publish = lambda version: asyncio.sleep(0.05)
    await rig.train(learner)
    with (out := tmp_path / "last.json").open("w") as file:
        write_trace(tmp_path / "run", file, range(3, 4))
    assert (counts(out, "driver")["collect"], counts(out, "episodes")["episode of walk"]) == (1, 2)


async def test_the_phase_that_failed_is_traced(tmp_path):
    rig = Rig(configure(f"run.dir={tmp_path}/run")).trouble("reset", EnvFault("down"))
    with pytest.raises(Outage):
        await rig.train()
    assert [event["name"] for event in read_lines(tmp_path / "run" / "traces" / "driver.jsonl")] == ["collect"]


@pytest.mark.slow
def test_refusals(run, tmp_path):
    for arguments, message in [
        ([tmp_path], "holds no run"),
        ([run, "--steps", "3-1"], "--steps should be"),
        ([run, "--steps", "9", "--out", tmp_path / "none.json"], "has recorded nothing"),
        ([run, "--out", run / "summary.json"], "already exists"),
    ]:
        status, _, err = rollmesh(tmp_path, "trace", *map(str, arguments))
        assert status == 2 and message in err


async def test_a_callee_s_events_reach_the_caller_with_its_answers(monkeypatch):
    monkeypatch.setattr(tracing, "_process", "callee")
    in_transit = []

    async def double(number):
        with tracing.span("double", number=number):
            return 2 * number

    async def send(calls):
        async for answers in answer(calls, double):
            in_transit.extend(tracing.drain())
            yield answers

    rpc = BatchedRpc(send, EnvFault)
    assert await asyncio.gather(rpc.call(1), rpc.call(2)) == [2, 4]
    assert not in_transit and [event[4]["number"] for event in tracing.drain()] == [1, 2]
