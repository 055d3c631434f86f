"""`rollmesh proxy` on real Ray."""

import json
import os
import re
import signal
from contextlib import contextmanager

import httpx
import pytest

from rollmesh.config.schema import Machine
from rollmesh.harness.host_lock import HostLock
from rollmesh.serve.api.auth import TOKEN_VARIABLE
from tests.support.commands import DRY, Cluster, Command, ray_scratch
from tests.support.machine import FakeMachine, interleavings, sessions
from tests.support.processes import listening, running, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.extended]
TOKEN = "a-token-for-this-test"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMESH_LOCK_DIR", str(tmp_path / "locks"))
    with FakeMachine.started() as started:
        listed = [{"name": "vm", "settle": 600, "config": {"port": started.port}}]  # no test outlasts an unclean lease
        task = {"env": "tests.support.machine:Driven", "max_turns": 1, "machines": listed}
        started.task = f"tasks.desk={json.dumps(task)}"
        yield started


@contextmanager
def client_of(command, **options):
    url = command.wait_until(lambda: re.search(r"ready at (\S+)", command.output))[1]
    with httpx.Client(base_url=url, timeout=120, trust_env=False, **options) as client:
        yield client


def open_session(client, **options):
    return f"/sessions/{client.post('/sessions', json={'task': 'desk'}, **options).raise_for_status().json()['id']}"


def is_clean():
    view = HostLock(Machine(name="vm")).view()
    return (view.holder, view.rest) == (None, None)


def test_clients_take_turns_with_a_run_and_a_killed_proxy_leaves_nothing(machine, tmp_path):
    training = [*DRY, machine.task, "run.steps=100000", "rollout={n: 2, groups: 1}", f"run.dir={tmp_path}/run"]
    with (
        Cluster().started() as cluster,
        Command(
            "rollmesh", "proxy", machine.task, "--port=0", "--idle=2", RAY_ADDRESS=cluster.address, OWNER="http"
        ) as proxy,
        cluster.train(*training, OWNER="run") as run,
        client_of(proxy) as client,
    ):
        run.wait_until(lambda: machine.scored(owner="run"))
        for _ in range(3):
            session = open_session(client)
            assert client.post(f"{session}/step", json={"turn": 1, "reply": "go"}).json()["stop"] == "turn_limit"
            assert client.post(f"{session}/finish").json()["reward"] == 0

        abandoned = open_session(client)
        reset = machine.log[-1]
        with pytest.raises(httpx.ReadTimeout):  # a second client tires of waiting
            open_session(client, timeout=0.3)
        run.wait_until(lambda: len(machine.scored(reset.start, "run")) > 2)
        assert reset.owner == "http" and machine.scored(reset.start)[0].start > reset.end + 2
        assert client.get(abandoned).status_code == 404
        assert "".join(played.owner[0] for played in sessions(machine.log)).count("h") == 4

        open_session(client)
        reset = machine.log[-1]
        proxy.process.kill()
        run.wait_until(lambda: machine.scored(reset.start, "run"))
        run.process.send_signal(signal.SIGINT)
        run.status()
        cluster.wait_until_clean()
    assert interleavings(machine.log) == 0 and len(machine.scored(owner="http")) == 3


def test_on_a_private_cluster_ctrl_c_returns_the_machine_and_leaves_nothing(machine):
    with (
        ray_scratch() as scratch,
        Command("rollmesh", "proxy", machine.task, "--port=0", RAY_TMPDIR=scratch, **{TOKEN_VARIABLE: TOKEN}) as proxy,
        client_of(proxy, headers={"Authorization": f"Bearer {TOKEN}"}) as client,
    ):
        assert client.get("/tasks", headers={"Authorization": "Bearer wrong"}).status_code == 401
        open_session(client)
        family = proxy.family()
        assert listening(family) == {"127.0.0.1"} and not is_clean()
        os.killpg(proxy.process.pid, signal.SIGINT)
        assert proxy.status() == 0 and "Traceback" not in proxy.output and TOKEN not in proxy.output
        wait_for(lambda: not running(family), 30)
        assert is_clean()
