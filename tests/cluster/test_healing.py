"""The parts of healing that need no cluster. tests/e2e/ and `benchmarks.survive` have the others."""

import subprocess
import sys

import pytest

from rollmesh.cluster import connect
from rollmesh.cluster.learner_client import LearnerClient
from rollmesh.cluster.plan import Plan
from rollmesh.cluster.room import with_fewer_workers
from rollmesh.errors import LearnerLost, Lost, RunError

TIMED_OUT = "The current node timed out during startup. This could happen because of many things."


class Transport:
    def __init__(self, *failures):
        self.failures, self.events = list(failures), []

    async def call(self, label, work):
        self.events.append(label)
        if self.failures:
            raise self.failures.pop(0)

    async def sleep_sampler(self):
        self.events.append("sleep")


@pytest.mark.parametrize(
    ("placement", "width", "room", "expected"),
    [("apart", 1, 3, (3, 2)), ("colocated", 2, 3, (3, 1)), ("colocated", 2, 1, None), ("apart", 1, 0, None)],
)
def test_fewer_workers_take_their_colocated_replicas_with_them(placement, width, room, expected):
    plan = with_fewer_workers(Plan(placement, 4, 2, width, 8), room)
    assert (plan and (plan.workers, plan.replicas)) == expected


async def test_publishing_is_begun_again_if_the_store_is_restarted_but_not_if_the_learner_is_lost():
    (client := LearnerClient(None)).connect(transport := Transport(Lost("restarted")))
    await client.publish(1)
    assert transport.events == ["publish"] * 2
    client.connect(Transport(LearnerLost("died")))
    with pytest.raises(LearnerLost):
        await client.publish(1)


async def test_only_weights_that_have_been_published_are_published_again():
    transport = Transport()
    (client := LearnerClient(None, transport.sleep_sampler)).connect(transport)
    await client.publish(1)
    await client.release_gpus()
    await client.publish_again()
    assert transport.events == ["publish", "offload", "sleep", "offload", "publish", "offload"]
    await client.update([], 1, 0)
    await client.publish_again()
    assert transport.events[-1] == "update"


@pytest.mark.slow
def test_rays_start_is_tried_again_and_then_names_its_cause(monkeypatch):
    started, warnings = [], []

    def time_out(*_):
        started.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]))
        raise Exception(TIMED_OUT)

    monkeypatch.setattr(connect.ray_compat, "start_cluster", time_out)
    with pytest.raises(RunError, match=r"3 tries \(Exception: The current node timed out during startup\). This host"):
        connect._start_private("title", False, warnings.append)
    assert len(warnings) == 2 and [process.wait(10) for process in started] == [-9] * 3
