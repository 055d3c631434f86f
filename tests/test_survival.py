"""What `benchmarks.survive` relies on, without a cluster: that its audit can fail, and the faults that it guards."""

import asyncio
import dataclasses
import errno
import json
import shutil
import subprocess
import sys
import time

import pytest

from rollmesh import Env, Observation
from rollmesh.config import Task, load_config
from rollmesh.errors import EnvCrash, EnvFault
from rollmesh.harness.guard import GuardedEnv
from rollmesh.store.files import read_lines, to_lines, write_atomically
from tests.support.audit import TURNS, Audit
from tests.support.commands import DRY
from tests.support.local import LocalMesh
from tests.support.machine import FakeMachine
from tests.support.rig import Rig, configure


@pytest.fixture(scope="module")
def witnessed(tmp_path_factory):
    """A run in which one attempt hung: its folder, its schedule, the server's log and that attempt."""
    folder = tmp_path_factory.mktemp("witnessed") / "run"
    with FakeMachine.started() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OWNER", "one")
        task = {"env": "tests.support.audit:Witnessed", "config": {"port": server.port}, "max_turns": TURNS}
        settings = [f"tasks.desk={json.dumps(task)}", "tasks.desk.timeouts.finish=0.5", "rollout={n: 2, groups: 1}"]
        mesh = LocalMesh(load_config([], [*DRY, *settings, f"run.dir={folder}", "run.steps=2"]))
        sprung = server.trap("score", "one", lambda _: "hang")
        asyncio.run(mesh.train())
    return folder, mesh.run.schedule, server.log, sprung().episode


def rewritten(name, change):
    return lambda folder, *_: (folder / name).write_text(to_lines(change(read_lines(folder / name))))


def second_changed(**changes):
    return rewritten("episodes/train-000002.jsonl", lambda lines: [lines[0], lines[1] | changes])


def hung_attempt_scored(folder, _log, struck):
    second_changed(final={"info": {"attempt": struck}})(folder)


def attempt_unrecorded(_folder, log, _struck):
    last_reset = [work for work in log if work.operation == "reset"][-1]
    log.append(dataclasses.replace(last_reset, episode=f"{last_reset.episode}again"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forge", "finding"),
    [
        (lambda *_: None, None),
        (rewritten("metrics.jsonl", lambda rows: [*rows, rows[-1]]), "one row for each step"),
        (rewritten("episodes/train-000002.jsonl", lambda lines: lines[1:]), "the metrics count"),
        (rewritten("episodes/faults-train-000001.jsonl", lambda _: []), "neither scored nor recorded"),
        (attempt_unrecorded, "neither scored nor recorded"),
        (second_changed(item=7), "not the one that was planned"),
        (rewritten("episodes/train-000002.jsonl", lambda lines: [lines[0]] * 2), "scored twice"),
        (second_changed(reward=0.0), "did not earn 0.0"),
        (second_changed(final=None), "did not run its course"),
        (hung_attempt_scored, "did not run its course"),
        (lambda folder, *_: (folder / "checkpoints/.saving-3").mkdir(), ".saving-3 was left"),
    ],
)
def test_the_audit_passes_a_sound_run_and_finds_each_forgery(witnessed, tmp_path, forge, finding):
    original, schedule, log, struck = witnessed
    folder, log = shutil.copytree(original, tmp_path / "run"), list(log)
    forge(folder, log, struck)
    audit = Audit(folder, schedule, {"desk": log}, [struck])
    found = [*audit.unaccounted(), *audit.scored_faults(), *audit.litter()]
    assert any(finding in one for one in found) if finding else not found


@pytest.mark.slow
def test_the_audit_finds_an_episode_that_was_played_again(witnessed):
    folder, schedule, log, struck = witnessed
    audit = Audit(folder, schedule, {"desk": log})
    logged = {
        one["final"]["info"]["attempt"]: time.monotonic() for one in read_lines(folder / "episodes/train-000002.jsonl")
    }
    assert not list(audit.played_again(logged)) and struck in audit.unrecorded(logged)
    last_reset = [work for work in log if work.operation == "reset"][-1]
    again = dataclasses.replace(last_reset, episode=f"{last_reset.episode}again", start=time.monotonic())
    audit = Audit(folder, schedule, {"desk": [*log, again]})
    assert list(audit.played_again(logged | {"other": 0})) == [
        "attempt other was logged, and then left out",
        f"attempt {again.episode} played again what had been logged",
    ]


class Writes(Env):
    async def reset(self, seed):
        return Observation("")

    async def step(self, reply):
        with open(reply, "w") as file:
            file.write("a line of the environment's log")


@pytest.mark.parametrize(("path", "kind"), [("/dev/full", EnvFault), ("/", EnvCrash)])
async def test_a_full_disk_is_never_a_crash_that_could_be_scored(path, kind):
    env = GuardedEnv(Task(env=f"{__name__}:Writes", on_crash="fail"))
    await env.reset(0)
    with pytest.raises(kind):
        await env.step(path)


def test_a_write_to_a_full_disk_names_its_file_and_leaves_the_old_one_alone(tmp_path):
    write_atomically(path := tmp_path / "summary.json", "old")
    (tmp_path / ".summary.json.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"summary\.json") as caught:
        write_atomically(path, "new")
    assert (caught.value.errno, list(tmp_path.iterdir()), path.read_text()) == (errno.ENOSPC, [path], "old")


async def test_a_resume_removes_what_a_kill_left_half_written(tmp_path):
    await Rig(configure(f"run.dir={tmp_path}")).train()
    (tmp_path / "episodes/.faults-train-000002.jsonl.partial").write_text("{")
    await Rig(configure(f"run.dir={tmp_path}", "run.steps=2")).train()
    assert sorted(path.name for path in (tmp_path / "episodes").iterdir()) == [
        "train-000001.jsonl",
        "train-000002.jsonl",
    ]


def test_the_cause_reaches_the_terminal_when_the_log_cannot_be_written(tmp_path):
    (tmp_path / "driver.log").symlink_to("/dev/full")
    script = (
        "import pathlib; from rollmesh.jobs import cli\n"
        "def fail(*_, **__): cli.Terminal.divert(pathlib.Path()); raise cli.RunError('the cause')\n"
        "cli.app = fail; cli.main(['train'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.splitlines()[:1]) == (1, ["rollmesh: the cause"])
