"""A short, seeded form of benchmarks/chaos.py."""

import asyncio
import io

import pytest

from rollmesh.config import Task
from rollmesh.rollout.play import Player, play
from tests.support.chaos import Chaos
from tests.support.machine import FakeMachine, Work, interleavings


@pytest.mark.slow
@pytest.mark.extended
def test_two_jobs_of_a_cluster_and_a_visitor_never_meet_on_a_machine(tmp_path):
    with Chaos.started(tmp_path, seed=1) as chaos:
        for fault in "freeze before sending", "late request", "freeze proxy", "freeze collector", "freeze play":
            chaos.play([fault])
        chaos.play(["kill session", "freeze lock"])
        assert chaos.violations() == []
    # A fenced Session must not pass for one that its action crashed.
    assert any("it had lost its lease" in log.read_text() for log in tmp_path.glob("*/logs/collector.log"))


@pytest.mark.slow
@pytest.mark.extended
def test_a_frozen_private_cluster_loses_the_machine_to_another(tmp_path):
    with Chaos.started(tmp_path, private=True, seed=1) as chaos:
        chaos.play(["freeze cluster"])
        assert chaos.violations() == []


@pytest.mark.parametrize(("names", "count"), [(["vm", "vm"], 0), (["vm", "alias"], 1)])
async def test_without_a_shared_lock_episodes_do_meet(names, count):
    with FakeMachine.started(step_seconds=0.1) as machine:
        tasks = [Task(env="tests.support.machine:Driven", config={"port": machine.port}, machines=[n]) for n in names]
        await asyncio.gather(*(play("desk", one, 0, Player(io.StringIO("go"), io.StringIO(), False)) for one in tasks))
    assert (len(machine.scored()), interleavings(machine.log)) == (2, count)


@pytest.mark.parametrize(
    ("spans", "count"),
    [
        ([("a", 0, 1), ("a", 2, 3), ("b", 4, 5)], 0),
        ([("a", 0, 1), ("b", 2, 3), ("a", 4, 5)], 1),
        ([("a", 0, 9), ("b", 2, 3), ("c", 4, 5)], 2),
        ([("a", 0, None), ("b", 0.001, 0.002)], 1),
    ],
)
def test_the_judge_finds_a_request_between_or_beside_those_of_another_episode(spans, count):
    assert interleavings([Work("step", "job", episode, 0, start, end) for episode, start, end in spans]) == count
