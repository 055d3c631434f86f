"""`rollmesh play`, with an environment from the current folder."""

import io
import json
import os
import subprocess

import pytest

from rollmesh import EnvFault
from rollmesh.config.schema import Machine
from rollmesh.errors import InputError
from rollmesh.harness.host_lock import HostLock
from rollmesh.rollout.play import Player, choose_task, play
from tests.support.rig import Rig, Walk, configure
from tests.support.terminal import ASCII_LOCALE, ROLLMESH, rollmesh

PLUGIN = """
import time
from pathlib import Path
from rollmesh import Env, Observation, Outcome

class Echo(Env):
    async def reset(self, seed):
        print("noise")
        return Observation(f"seed {seed}")

    async def step(self, reply):
        if reply == "block":
            time.sleep(600)
        reward = {"win": 1, "nan": float("nan")}.get(reply, 0)
        return Outcome(Observation(reply), reward, done=reward == 1, success=reward == 1, valid=reward == 1)

    async def finish(self):
        return Outcome(Observation("scored"), 0.5, done=True)

    async def close(self):
        Path("closed").touch()
"""
ECHO = "play", "tasks.echo.env=my_envs:Echo", "--task", "echo"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").write_text(PLUGIN)
    monkeypatch.setenv("ROLLMESH_LOCK_DIR", str(tmp_path / "locks"))
    return tmp_path


async def played(rig, replies, as_json=True, seed=0):
    out = io.StringIO()
    await play(*choose_task(rig.config, None), seed, Player(io.StringIO(replies), out, as_json))
    return out.getvalue()


@pytest.mark.slow
def test_json_prints_an_object_for_the_reset_each_step_and_the_final_scoring(project):
    replies = '\ufeff"é\\n${x}"\r\n\n"win"\n"unread"\n'.encode()
    status, out, err = rollmesh(project, *ECHO, "--seed", "7", "--json", stdin=replies, **ASCII_LOCALE)
    keys = "observation", "reward", "done", "success", "valid"
    assert [[json.loads(line)[key] for key in keys] for line in out.splitlines()] == [
        ["seed 7", 0, False, False, True],
        ["é\n${x}", 0, False, False, False],
        ["win", 1, True, True, True],
        ["scored", 0.5, True, False, True],
    ]
    assert (status, err, (project / "closed").exists()) == (0, "noise\n", True)


@pytest.mark.slow
def test_a_person_sees_rewards_and_no_control_characters(project):
    status, out, _ = rollmesh(project, *ECHO, stdin=b"\x1b[2J\xff\nwin\n")
    lines = ["seed 0", "> \ufffd[2J\ufffd  [invalid action]", "> win  [reward 1]", "scored  [reward 0.5]"]
    assert (status, out.splitlines()) == (0, [*lines, "Success, reward 1.5"])


@pytest.mark.slow
def test_a_fault_exits_1_with_no_score(project):
    status, out, err = rollmesh(project, *ECHO, "--json", stdin=b'"nan"\n')
    assert (status, len(out.splitlines()), (project / "closed").exists()) == (1, 1, True)
    assert err == "noise\nrollmesh: my_envs:Echo.step: the reward nan is not a finite number\n"


@pytest.mark.slow
def test_a_step_that_blocks_exits_1(project):
    status, _, err = rollmesh(project, *ECHO, "tasks.echo.timeouts.step=0.01", stdin=b"block\n")
    assert (status, err) == (1, "noise\nrollmesh: step gave no answer within 0.01 s\n")


@pytest.mark.slow
def test_a_reader_that_leaves_causes_no_traceback(project):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([ROLLMESH, *ECHO], cwd=project, input=b"", stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (done.returncode, b"Traceback" in done.stderr, (project / "closed").exists()) == (1, False, True)


@pytest.mark.parametrize(("replies", "steps"), [("", []), ('"a"\n"b"\n', ["a"])])
async def test_the_end_of_input_and_the_turn_limit_lead_to_the_final_scoring(replies, steps):
    rig = Rig(configure("tasks.walk.max_turns=1"))
    last = json.loads((await played(rig, replies)).splitlines()[-1])
    assert (rig.seen("step"), last["reward"], rig.events[-2:]) == (steps, 0.5, [("finish", None), ("close", None)])


@pytest.mark.parametrize(
    ("replies", "seed", "message"),
    [("north\n", 0, "one JSON string a line"), ("3\n", 0, "one JSON string a line"), ("", 5, "has rows 0 to 4")],
)
async def test_bad_input_is_refused(replies, seed, message):
    with pytest.raises(InputError, match=message):
        await played(Rig(configure("tasks.walk.config.size=5")), replies, seed=seed)


def test_an_unknown_task_is_refused():
    with pytest.raises(InputError, match="no task is named 'wakl'; did you mean walk"):
        choose_task(configure(), "wakl")


async def test_play_waits_for_the_machine_probes_it_if_dirty_and_frees_it(project, monkeypatch):
    rig = Rig(configure("tasks.walk.machines=[{name: vm-a, settle: 0}]", "tasks.walk.timeouts.lease=0.02"))
    monkeypatch.setattr(Walk, "probe", lambda config: rig.enter("probe"))
    await (other := HostLock(Machine(name="vm-a", settle=0))).acquire("other", 1)
    with pytest.raises(EnvFault, match="another command on this host held machine vm-a"):
        await played(rig, "")
    other.release(clean=False)
    await played(rig, "")
    assert [phase for phase, _ in rig.events] == ["probe", "reset", "finish", "close"]
    assert await other.acquire("other", 1) is False


@pytest.mark.slow
async def test_a_fault_leaves_the_machine_marked(project):
    assert rollmesh(project, *ECHO, "tasks.echo.machines=[{name: vm-a, settle: 0}]", stdin=b"nan\n")[0] == 1
    assert await HostLock(Machine(name="vm-a", settle=0)).acquire("next", 1) is True
