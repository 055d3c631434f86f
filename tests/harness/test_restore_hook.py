"""A machine's restore hook."""

import json
import subprocess
import sys

import psutil
import pytest

from rollmesh.config import Task
from rollmesh.errors import EnvFault, EnvTimeout
from rollmesh.harness.guard import GuardedEnv, time_limit
from rollmesh.harness.registry import machines_of
from tests.support.processes import wait_for

LINGER = "sleep 60 & echo $! > pid.tmp; mv pid.tmp pid; wait"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def guarded(hook, **timeouts):
    task = Task(env="maze", config={"length": 2}, machines=[{"name": "vm $(a)", "restore": hook}], timeouts=timeouts)
    (machine,) = machines_of("t", task)
    assert time_limit(task, machine, "reset") == task.timeouts.reset + task.timeouts.restore
    return GuardedEnv(task, machine)


def gone(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_it_runs_before_each_reset_and_is_told_the_machine(tmp_path):
    hook = 'printf "%s\n" "$ROLLMESH_MACHINE" "$ROLLMESH_CONFIG_LENGTH" "$ROLLMESH_MACHINE_CONFIG" >> seen'
    for form in (hook, ["sh", "-c", hook]):
        await (env := guarded(form)).reset(0)
        assert env.answered
    assert (tmp_path / "seen").read_text().splitlines() == ["vm $(a)", "2", json.dumps({"length": 2})] * 2


@pytest.mark.parametrize(
    ("hook", "message"), [("echo no snapshot >&2; exit 3", "status 3: no snapshot"), (["./missing"], "status 127")]
)
async def test_a_failure_is_a_fault(hook, message):
    with pytest.raises(EnvFault, match=f"maze.restore on machine .*{message}"):
        await (env := guarded(hook)).reset(0)
    assert not env.answered


async def test_a_timeout_ends_all_that_it_started(tmp_path):
    with pytest.raises(EnvTimeout):
        await guarded(LINGER, restore=0.4).reset(0)
    wait_for(lambda: gone(tmp_path / "pid"), 10)


@pytest.mark.slow
def test_it_does_not_outlive_a_killed_holder(tmp_path):
    program = (
        "import asyncio; from rollmesh.harness.restore_hook import Machine, restore; "
        f"asyncio.run(restore(Machine(name='a', restore={LINGER!r})))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as holder:
        wait_for((tmp_path / "pid").exists, 50)
        holder.kill()
    wait_for(lambda: gone(tmp_path / "pid"), 10)
