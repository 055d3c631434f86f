"""A plug-in's dead endpoint must never count as a crash that the agent caused."""

import socket
import urllib.request

import httpx
import pytest

from rollmesh import Env, Observation
from rollmesh.config import Task
from rollmesh.errors import EnvCrash, EnvFault
from rollmesh.harness.guard import GuardedEnv

CLIENTS = {
    "httpx": lambda url: httpx.Client(trust_env=False, verify=False).get(url),
    "urllib": lambda url: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url),
    "a bug": lambda url: int(url),
}


class Calls(Env):
    async def reset(self, seed):
        return Observation("")

    async def step(self, reply):
        CLIENTS[reply](self.config["url"])


@pytest.mark.parametrize(("client", "kind"), [("httpx", EnvFault), ("urllib", EnvFault), ("a bug", EnvCrash)])
async def test_a_refused_connection_is_a_fault_whichever_client_wraps_it(client, kind):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env = GuardedEnv(Task(env=f"{__name__}:Calls", config={"url": f"http://127.0.0.1:{deaf.getsockname()[1]}"}))
        await env.reset(0)
        with pytest.raises(kind):
            await env.step(client)
