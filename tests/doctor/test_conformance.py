"""Each conformance check, on an environment that fails it."""

import asyncio
import re
import subprocess
import time

import pytest

from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.doctor import contract
from rollmesh.doctor.conformance import check_env, subject_for
from rollmesh.doctor.contract import CHECKS, CheckResult, run_checks
from rollmesh.doctor.findings import Verdict
from rollmesh.errors import InputError
from rollmesh.harness.host_lock import HostLock
from tests.support import flawed
from tests.support.commands import ROOT
from tests.support.machine import FakeMachine
from tests.support.processes import family, running, wait_for
from tests.support.terminal import rollmesh


class Listener(list):
    """In place of the parent process, whose alarm would end this one."""

    tell = list.append

    def begin(self, stage):
        pass


async def found(env, *names, wait=1, **keys):
    subject = subject_for("it", Task(env=f"tests.support.flawed:{env}", **keys), (), wait)
    await run_checks(told := Listener(), subject, [check for check in CHECKS if check.name in names or not names])
    return [one.finding for one in told if isinstance(one, CheckResult)]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(contract.gc, "collect", lambda: 0)  # seconds, in a process that has imported torch


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMESH_LOCK_DIR", str(tmp_path))
    with FakeMachine.started() as started:
        yield started


def desk(machine):
    return {"machines": [{"name": "vm", "settle": 0, "config": {"port": machine.port}}]}


async def test_a_sound_environment_passes_every_check():
    assert [one.verdict for one in await found("Sound")] == [Verdict.OK] * len(CHECKS)


@pytest.mark.parametrize(
    ("env", "config", "check", "detail", "remedy"),
    [
        ("Gym", {}, "types", "expected an Outcome, got", "step() an Outcome"),
        ("Wordy", {}, "types", "step gave done='no', which would count as True", "True or False"),
        ("Tooled", {}, "types", "tools.. gave {", "a list"),
        ("Rows", {"size": 0}, "types", "size.. is 0", "from 1 up"),
        (
            "Rows",
            {"size": 11},
            "size",
            r"size.. is 11, but on seed 10, .*IndexError.*flawed.py, line \d+",
            "size() - 1",
        ),
        ("Rows", {}, "size", "there is no size.., .* on seed 1073741823", "say how many"),
        ("Unscorable", {}, "rewards", "on seed 3, step gave the reward nan", "finite"),
        ("Unranked", {}, "rewards", "score_group: ZeroDivisionError", "drop these episodes"),
        ("Forgetful", {}, "same seed", "seed 5, played again: `text` of reset went from 'Room", "random.Random(seed)"),
        ("Monotone", {}, "different seeds", "the same episode", "by the seed"),
        ("Trusting", {}, "odd replies", "given a digit that .*ValueError.*also given a number of 5,000", "valid=False"),
        ("TrustingRules", {}, "odd replies", "UnicodeEncodeError.*also given non-ASCII", "valid=False"),
        ("Generous", {}, "finish", "without a step scored 1", "doing nothing"),
        ("Unready", {}, "finish", "before any step, .*AttributeError", "at any turn"),
        ("Unclosable", {}, "close", "without a reset, .*close: AttributeError", "__init__"),
        ("Leaky", {}, "close", "more asyncio tasks", "End in close()"),
        ("Sharing", {}, "instances", "seed 0, beside another episode: `text` of step 1", "on self"),
    ],
)
async def test_a_flaw_is_found_with_its_remedy(env, config, check, detail, remedy):
    (finding,) = await found(env, check, config=config)
    assert (finding.verdict, finding.what) == (Verdict.FAILED, f"it: {check}")
    assert re.search(detail, finding.detail) and remedy in finding.remedy


async def test_blocking_the_loop_is_noted_unless_the_task_is_isolated(monkeypatch):
    monkeypatch.setattr(contract, "MAX_STALL_SECONDS", 0.05)
    (finding,) = await found("Slow", "event loop", config={"blocks": True})
    assert finding.verdict is Verdict.NOTE and finding.detail.startswith("finish blocks its process")
    assert (await found("Slow", "event loop", config={"blocks": False}))[0].verdict is Verdict.OK
    assert (await found("Slow", "event loop", config={"blocks": True}, isolated=True))[0].verdict is Verdict.SKIPPED


async def test_a_true_size_passes_and_one_row_need_not_vary():
    assert [one.verdict for one in await found("Rows", "size", config={"size": 10})] == [Verdict.OK]
    assert [one.verdict for one in await found("Rows", "different seeds", config={"size": 1})] == [Verdict.SKIPPED]


async def test_a_machine_is_waited_for_and_left_clean(machine):
    await (holder := HostLock(Machine(name="vm"))).acquire("ticket", 1)
    (busy,) = await found("Desk", wait=0.05, **desk(machine))
    assert busy.verdict is Verdict.FAILED and "--wait" in busy.remedy
    checking = asyncio.create_task(found("Desk", wait=60, **desk(machine)))
    await asyncio.sleep(0.05)
    freed = time.monotonic()
    holder.release(clean=False)
    assert Verdict.FAILED not in [one.verdict for one in await checking]
    assert machine.log[0].operation == "probe" and machine.log[0].start > freed
    view = holder.view()
    assert (view.holder, view.rest) == (None, None)


@pytest.mark.slow
def test_after_a_fault_on_a_machine_the_checks_go_on_in_a_new_process_after_a_probe(machine):
    def fail_later(_):
        machine.trap("step", "None", lambda _: "broken")

    machine.trap("score", "None", fail_later)
    with pytest.raises(AssertionError, match=r"failed 1 check\(s\)\nFAIL  Desk: size: "):
        check_env(flawed.Desk, **desk(machine))
    (probe,) = [index for index, work in enumerate(machine.log) if work.operation == "probe"]
    assert machine.log[probe - 1].operation == "step" and machine.log[probe - 1].pid != machine.log[probe].pid


@pytest.mark.slow
async def test_the_function_finds_what_differs_between_processes_even_from_an_async_test():
    with pytest.raises(AssertionError, match=r"(?s)failed 1 check.*FAIL  Hashing: another process: .*-> hash\(\)"):
        check_env(flawed.Hashing)


@pytest.mark.slow
async def test_the_checks_end_what_the_environment_started_and_no_process_of_their_caller(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        await found("Sound", "types")
        with pytest.raises(AssertionError, match="after starting a server"):
            check_env(flawed.Spawning, {"pids": str(pids := tmp_path / "pids")})
    assert bystander.returncode == 0
    started = [int(pid) for pid in pids.read_text().split()]
    wait_for(lambda: started and not any(running(family(pid)) for pid in started), 10)


def test_the_function_refuses_what_it_cannot_check():
    class Local(flawed.Sound):
        pass

    with pytest.raises(InputError, match="top of a module"):
        check_env(Local)
    with pytest.raises(InputError, match="max_turns"):
        check_env(flawed.Sound, max_turn=3)


@pytest.mark.slow
def test_the_command_checks_each_task_and_outlives_an_exit():
    tasks = [f"tasks.{name}.env=tests.support.flawed:{name}" for name in ("Fatal", "Gym")]
    status, out, err = rollmesh(ROOT, "check", *tasks)
    assert (status, err.splitlines()[-1]) == (1, "rollmesh: 2 check(s) failed, 1 skipped")
    assert "FAIL  Fatal: odd replies: step: its process ended with status 3\n      -> " in out
    assert "ok    Fatal: finish" in out and "ok    Fatal: another process" in out
    assert "FAIL  Gym: types" in out and "skip  Gym: size, rewards" in out


@pytest.mark.slow
def test_the_command_exits_2_on_a_class_that_is_not_there():
    status, out, err = rollmesh(ROOT, "check", "tests.support.flawed:Missing")
    assert (status, out) == (2, "") and "cannot load environment" in err
