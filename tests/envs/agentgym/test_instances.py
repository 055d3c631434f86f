"""Servers are shared out, and their instances are closed or used again whatever happens."""

import asyncio
import subprocess
import sys

import pytest

from rollmesh.errors import EnvFault, EnvTimeout, Fault
from tests.support.agentgym import dead_address
from tests.support.commands import ROOT

CANNOT_CLOSE = 500, b"Internal Server Error"


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def play(episode):
    async def play(name, url, seed=0, **config):
        env = episode(name, url, **config)
        try:
            await env.reset(seed)
            return await env.step("```click [1]``` Action: earn 50")
        finally:
            await env.close()

    return play


async def test_episodes_are_spread_and_leave_nothing(gym, play, tmp_path):
    servers = gym("webarena"), gym("webarena")
    await asyncio.gather(*(play("webarena", ",".join(one.url for one in servers)) for _ in range(8)))
    assert [(len(one.sent("/step")), one.open) for one in servers] == [(4, {})] * 2
    assert not list(tmp_path.glob("locks/*/*"))


async def test_a_textcraft_item_keeps_to_one_server(gym, play):
    servers = gym("textcraft"), gym("textcraft")
    for seed in (4, 4, 5, 5):
        await play("textcraft", [one.url for one in servers], seed)
    assert [[body["data_idx"] for body in one.sent("/reset")] for one in servers] == [[4, 4], [5, 5]]


async def test_a_dead_server_costs_no_episode(gym, play):
    urls = [dead_address(), gym("textcraft").url]
    assert (await play("textcraft", urls)).valid
    with pytest.raises(EnvFault, match="cannot connect to 127"):
        await play("textcraft", urls[0])


@pytest.mark.parametrize("hangs", [True, False])
async def test_a_retry_avoids_the_server_that_failed(hangs, gym, play):
    bad, good = gym("textcraft"), gym("textcraft")
    bad.held, bad.broken = ({"/step"}, {}) if hangs else (set(), {"/step": {"error": "no"}})
    with pytest.raises(Fault):
        await play("textcraft", [bad.url, good.url], timeouts={"step": 0.3 if hangs else 60})
    await play("textcraft", [bad.url, good.url])
    assert [(len(one.sent("/step")), one.open) for one in (bad, good)] == [(1, {})] * 2


async def test_an_instance_that_arrives_after_every_deadline_is_closed(gym, episode):
    (server := gym("webarena")).held.add("/create")
    env = episode("webarena", server.url, timeouts={"reset": 0.1, "close": 0.05})
    for call in (env.reset(0), env.close()):
        with pytest.raises(EnvTimeout):
            await call
    server.go_on.set()
    await until(lambda: server.sent("/close") and not server.open)


async def test_a_cancelled_reset_leaves_nothing(gym, play):
    (server := gym("webarena")).held.add("/reset")
    playing = asyncio.create_task(play("webarena", server.url))
    await until(lambda: server.sent("/reset"))
    playing.cancel()
    await asyncio.wait([playing])
    assert not server.open


async def test_instances_that_cannot_be_closed_are_used_again(gym, play):
    (server := gym("sciworld")).broken["/close"] = CANNOT_CLOSE
    for _ in range(3):
        outcomes = await asyncio.gather(*(play("sciworld", server.url) for _ in range(3)))
        assert [one.reward for one in outcomes] == [50] * 3
    assert len(server.open) == 3


async def test_a_kept_instance_outlasts_a_bad_item_but_not_its_own_loss(gym, play):
    (server := gym("sciworld")).broken = {"/close": CANNOT_CLOSE}
    await play("sciworld", server.url)
    server.open.clear()
    for _ in range(2):
        await play("sciworld", server.url)
    assert [body["id"] for body in server.sent("/reset")] == [0, 0, 1, 1]
    server.broken["/reset"] = {"error": "list index out of range"}
    with pytest.raises(EnvFault, match="out of range"):
        await play("sciworld", server.url)
    server.broken.clear()
    for _ in range(2):
        await play("sciworld", server.url)
    assert not server.open


async def test_an_instance_that_may_still_be_at_work_rests_first(gym, play, monkeypatch):
    server = gym("sciworld")
    server.held, server.broken = {"/step"}, {"/close": CANNOT_CLOSE}
    with pytest.raises(EnvTimeout):
        await play("sciworld", server.url, timeouts={"step": 0.05})
    server.held, server.broken = set(), {}
    await play("sciworld", server.url)
    assert list(server.open) == [0] and [body["id"] for body in server.sent("/reset")] == [0, 1]
    monkeypatch.setattr("rollmesh.envs.agentgym.instances.REST_SECONDS", 0)
    await play("sciworld", server.url)
    assert not server.open


async def test_after_a_restart_no_episode_touches_anothers_instance(gym, episode):
    server = gym("webarena")
    old, new = episode("webarena", server.url), episode("webarena", server.url)
    await old.reset(1)
    server.restart()
    await new.reset(2)
    with pytest.raises(EnvFault, match="has restarted"):
        await old.step("```stop [1]```")
    await old.close()
    assert (await new.step("```stop [2]```")).reward == 1 and len(server.sent("/step")) == 1
    await new.close()


@pytest.mark.slow
async def test_the_next_episode_closes_what_a_killed_process_held(gym, play):
    server = gym("webarena")
    task = f"tasks.web={{env: agentgym, config: {{name: webarena, url: '{server.url}'}}}}"
    command = [sys.executable, "-c", "from rollmesh.jobs.cli import main; main()", "play", task]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, cwd=ROOT) as player:
        try:
            await until(lambda: server.sent("/observation"))
            await play("webarena", server.url)
            assert list(server.open) == [0]
        finally:
            player.kill()
    await play("webarena", server.url, reclaim=False)
    assert list(server.open) == [0]
    await play("webarena", server.url)
    assert not server.open
