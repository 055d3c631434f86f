"""A machine serves one holder at a time among the commands of a host."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from rollmesh import EnvFault
from rollmesh.config.schema import Machine
from rollmesh.harness.host_lock import HostLock, HostView
from rollmesh.utils.process import LocalProcess
from tests.support.processes import wait_for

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
            asyncio.run(lock(settle=0.5).acquire("dead", 1))
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    assert await asyncio.to_thread(hold_and_die) == -signal.SIGKILL
    with pytest.raises(TimeoutError):  # still settling; giving up must leave the mark
        await asyncio.wait_for(lock().acquire("impatient", 1), 0.05)
    assert 0 < lock(settle=0).view().rest < 0.5  # the dead holder's own `settle`, less the time already waited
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


async def test_waiters_are_served_in_order_and_shown(locks):
    await (holder := lock()).acquire("one", 1)
    order = []

    async def visit(name):
        await (own := lock()).acquire(name, 30)
        order.append(name)
        own.release(clean=True)

    visits = [asyncio.create_task(visit(name)) for name in "abcd"]
    await asyncio.sleep(0)
    view = lock().view()
    assert (view.holder.process.pid, len(view.queue), view.rest) == (os.getpid(), 4, None)
    holder.release(clean=True)
    await asyncio.gather(*visits)
    assert (order, lock().view(), len(list(locks.iterdir()))) == (list("abcd"), HostView(None, (), None), 1)


@pytest.fixture
def other():
    """Another process, which asks for the machine and then blocks its event loop. It may be silent for 0.5 s."""
    script = (
        "import asyncio, time; from rollmesh.config.schema import Machine;"
        "from rollmesh.harness.host_lock import HostLock;"
        "asyncio.run(HostLock(Machine(name='vm-a', settle=0), 0.5).acquire('other', 60)); print(flush=True);"
        "time.sleep(60)"
    )
    started = []

    def start():
        started.append(subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
async def test_a_holder_that_blocks_keeps_the_machine_and_a_frozen_one_is_killed(other):
    (holder := other()).stdout.readline()
    with pytest.raises(EnvFault, match=f"pid {holder.pid}"):
        await lock(settle=0).acquire("early", 1)
    holder.send_signal(signal.SIGSTOP)
    assert await lock(settle=0).acquire("next", 30) is True
    assert holder.poll() == -signal.SIGKILL


@pytest.mark.slow
async def test_a_frozen_waiter_is_passed_over_and_spared(other):
    await (holder := lock()).acquire("one", 1)
    waiter = other()
    wait_for(lambda: lock().view().queue)
    waiter.send_signal(signal.SIGSTOP)  # while it sleeps, since our claim is ahead of it
    holder.release(clean=True)
    await asyncio.sleep(0.6)
    assert await holder.acquire("two", 30) is False
    holder.release(clean=True)
    waiter.send_signal(signal.SIGCONT)
    assert waiter.stdout.readline() == b"\n"


async def test_a_claim_gets_no_process_killed_that_does_not_have_the_lock(locks):
    await lock().acquire("one", 1)
    with subprocess.Popen(["sleep", "60"]) as bystander:
        started = LocalProcess.of(bystander.pid).started
        claim = locks / f"{next(locks.glob('*.lock')).stem}.1.{bystander.pid}.{started * 1000:.0f}.1"
        claim.touch()
        os.utime(claim, (0, 0))
        with pytest.raises(EnvFault):
            await lock().acquire("two", 0.05)
        status = bystander.poll()
        bystander.kill()
    assert status is None
