from contextlib import asynccontextmanager

import pytest

from rollmesh.envs.terminal.env import Terminal
from tests.support.containers import Containers


@pytest.fixture(scope="module")
def docker():
    with Containers().started() as engine:
        yield engine


@pytest.fixture
def episode(docker):
    """Opens an episode of the task in a folder. Afterwards, the daemon must hold nothing."""

    @asynccontextmanager
    async def opened(folder, **config):
        env = Terminal({"path": str(folder), "network": False, **config})
        try:
            await env.reset(0)
            yield env
        finally:
            await env.close()

    yield opened
    assert not docker.everything()
