"""A machine serves one holder at a time among the commands of a host."""

import asyncio
import os
import signal

import pytest

from rollmesh import EnvFault
from rollmesh.config.schema import Machine
from rollmesh.envs.hostlock import HostLock

SETTLE = 600


@pytest.fixture(autouse=True)
def locks(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMESH_LOCK_DIR", str(tmp_path / "locks"))
    return tmp_path / "locks"


def lock(name="vm-a", settle=SETTLE):
    return HostLock(Machine(name=name, settle=settle))


async def test_a_held_machine_is_refused_until_a_clean_release():
    holder, other = lock(), lock("../vm-b")
    assert [await holder.acquire("one", 1), await other.acquire("other", 1)] == [False, False]
    with pytest.raises(EnvFault, match=r"another command on this host held machine vm-a for 0\.02 s"):
        await lock().acquire("two", 0.02)
    holder.release(clean=True)
    assert await lock().acquire("three", 1) is False


async def test_a_killed_holder_leaves_the_machine_to_settle_and_be_probed():
    def hold_and_die():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        try:
            asyncio.run(lock().acquire("dead", 1))
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    assert await asyncio.to_thread(hold_and_die) == -signal.SIGKILL
    with pytest.raises(TimeoutError):  # still settling; giving up must leave the mark
        await asyncio.wait_for(lock().acquire("impatient", 1), 0.05)
    assert await lock(settle=0).acquire("next", 1) is True


async def test_a_ticket_that_was_waited_out_elsewhere_needs_only_the_probe():
    await (holder := lock()).acquire("one", 1)
    holder.release(clean=False)
    assert await asyncio.wait_for(lock().acquire("two", 1, settled="one"), 30) is True


async def test_a_busy_holder_cannot_starve_a_waiting_command():
    await (busy := lock()).acquire("one", 1)
    waiting = asyncio.create_task(lock().acquire("two", 30))
    await asyncio.sleep(0)
    busy.release(clean=True)
    with pytest.raises(EnvFault):
        await busy.acquire("three", 0.02)
    assert await waiting is False


async def test_every_user_of_the_host_can_take_the_lock(locks):
    await lock().acquire("one", 1)
    assert [path.stat().st_mode & 0o7777 for path in (locks, *locks.iterdir())] == [0o1777, 0o666, 0o666]
