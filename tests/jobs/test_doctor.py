"""`rollmesh doctor`, as a user runs it."""

import json
import os

import pytest

from rollmesh.config.schema import Machine
from rollmesh.harness.host_lock import HostLock
from tests.support.cards import path_with_cards
from tests.support.commands import DRY, ROOT
from tests.support.desktop import practice_desktop
from tests.support.terminal import rollmesh


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMESH_LOCK_DIR", str(tmp_path / "locks"))

    def run(*arguments, **variables):
        own = {"NETRC": str(tmp_path / "netrc"), "WANDB_API_KEY": "", **variables}
        status, out, err = rollmesh(ROOT, "doctor", f"run.dir={tmp_path}/run", *arguments, **own)
        print(out, err)
        assert "Traceback" not in out + err and not (tmp_path / "run").exists()
        lines = out.splitlines()
        assert all(lines[index + 1].startswith("      -> ") for index, line in enumerate(lines) if line[:4] == "FAIL")
        return status, out, err

    return run


def faulty_task(name, machines=(), **settings):
    listed = [{"name": one, "config": {"ails": one}} for one in machines]
    return f"tasks.{name}={json.dumps({'env': 'tests.support.faulty_envs:FaultyEnv', 'machines': listed, **settings})}"


def lock(name, settle=0):
    return HostLock(Machine(name=name, settle=settle))


def has(out, *starts):
    return all(any(line.startswith(start) for line in out.splitlines()) for start in starts)


@pytest.mark.slow
def test_a_sound_config_passes_and_its_machine_is_left_clean(doctor, tiny):
    status, out, _ = doctor(f"model.path={tiny}", faulty_task("desk", ["vm"]), "--reply=go")
    assert (status, out.splitlines()[-1], lock("vm").view().rest) == (0, "no check failed", None)
    assert has(
        out,
        "ok    model: ",
        "ok    disk: ",
        "note  W&B login: ",
        "ok    plan: 1 Policy replica(s) and 1 Learner worker(s)",
        "ok    machine vm: no holder on this host; no queue; its locks are healthy",
        "ok    task desk: the bridge",
        "ok    task desk on machine vm: reset, step, score: the reply 'go' scored 0",
        "ok    task desk on machine vm: idle episode: scored 0",
    )


@pytest.mark.slow
@pytest.mark.extended
def test_every_check_runs_whatever_fails(doctor):
    status, out, err = doctor(
        "model.path=./missing",
        "rollout.n=1",
        "engine.replicas=100000",
        "tasks.lost.env=nowhere:Env",
        faulty_task("desk", ["bridge", "exit", "generous"]),
        faulty_task("slow", config={"ails": "checks block"}, timeouts={"step": 0.5}),
        RAY_ADDRESS="ray://nowhere",
    )
    assert (status, err.splitlines()[-1]) == (1, "rollmesh: 10 check(s) failed")
    assert has(
        out,
        *(f"FAIL  {what}: " for what in ("config", "RAY_ADDRESS", "model", "task lost", "plan")),
        "FAIL  task desk: the bridge: refused\ufffd[2J",
        "      -> Start socat.",
        "FAIL  task desk on machine bridge: reset, step, score: tests.support.faulty_envs:FaultyEnv.reset",
        "FAIL  task desk on machine exit: reset, step, score: its process ended with status 3",
        "FAIL  task desk on machine generous: idle episode: scored 1",
        "FAIL  task slow: endpoints: no answer within 0.5 s",
        "ok    task slow: reset, step, score: the reply 'WAIT' (an invalid action",
    )
    assert [lock(name).view().rest is not None for name in ("bridge", "exit", "generous")] == [True, True, False]


@pytest.mark.slow
@pytest.mark.extended
async def test_a_busy_or_resting_machine_is_shown_and_skipped_and_a_rested_one_is_probed(doctor):
    await (holder := lock("busy")).acquire("ticket", 1)
    for name, settle in ("resting", 600), ("unfit", 0):
        await (crashed := lock(name, settle)).acquire("ticket", 1)
        crashed.release(clean=False)
    status, out, _ = doctor(*DRY, faulty_task("desk", ["busy", "resting", "unfit"], timeouts={"step": 1}), "--wait=0.2")
    holder.release(clean=True)
    assert status == 1 and has(
        out,
        f"ok    machine busy: held by pid {os.getpid()} (",
        "note  machine resting: no holder on this host; no queue; its last lease ended unclean, so it rests 600 s",
        "skip  task desk on machine busy: episodes: the machine was not free within 0.2 s",
        "skip  task desk on machine resting: episodes",
        "FAIL  task desk on machine unfit: probe: ",
    )


@pytest.mark.slow
@pytest.mark.extended
def test_the_practice_desktop_passes(doctor):
    with practice_desktop() as desktop:
        task = {"env": "waa", "config": {**desktop.urls, "task_id": "read-sign-3"}}
        status, out, _ = doctor(*DRY, f"tasks.desk={json.dumps(task)}", "--reply=CLICK(x=0.5, y=0.5)")
    assert status == 0 and "invalid" not in out and "idle episode: scored 0" in out
    assert has(out, "ok    task desk: desktop server", "ok    task desk: evaluate server")


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["--wait=-1", "--wait=nan", "rolout.n=2"])
def test_bad_input_exits_2(doctor, argument):
    assert doctor(argument)[:2] == (2, "")


@pytest.mark.slow
@pytest.mark.extended
def test_a_groups_scoring_is_tried_too(doctor):
    status, out, _ = doctor(*DRY, "tasks.ranked.env=tests.support.flawed:Unranked")
    assert status == 1 and "score_group: ZeroDivisionError" in out


@pytest.mark.slow
@pytest.mark.extended
def test_what_train_refuses_at_its_start_fails_here_too(doctor, tiny):
    status, out, _ = doctor(f"model.path={tiny}", f"run.init_from={tiny}")
    assert status == 1 and f"FAIL  start-up checks: {tiny} is neither a checkpoint nor a run folder" in out


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(
    ("mib", "settings", "line"),
    [
        (23028, [], "ok    memory: It fits"),
        (1024, [], "note  memory: It does not fit"),
        (1024, ["model.max_context=256"], "FAIL  memory: It does not fit"),
    ],
)
def test_the_plan_is_made_for_the_card_that_is_here(doctor, tiny, tmp_path, mib, settings, line):
    _, out, _ = doctor(f"model.path={tiny}", *settings, PATH=path_with_cards(tmp_path, {"NVIDIA A10G": mib}))
    assert has(out, line)
