from contextlib import ExitStack

import pytest

from rollmesh.config import Task
from rollmesh.harness.guard import GuardedEnv
from tests.support.agentgym import Gym


@pytest.fixture(autouse=True)
def own_instance_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMESH_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setattr("rollmesh.web.client.RECONNECT_PAUSES", ())


@pytest.fixture
def gym():
    with ExitStack() as servers:
        yield lambda name: servers.enter_context(Gym(name))


@pytest.fixture
async def episode():
    """Makes an episode's environment, behind the guard that a Session puts it."""
    made = []

    def make(name, url, timeouts=None, **config):
        task = Task(env="agentgym", config={"name": name, "url": url, **config}, timeouts=timeouts or {})
        made.append(GuardedEnv(task))
        return made[-1]

    yield make
    for env in made:
        await env.close()
