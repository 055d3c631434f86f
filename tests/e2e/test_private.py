"""Commands that start a Ray cluster of their own."""

import os
import re
import signal
from pathlib import Path

import pytest

from rollmesh.cluster.connect import find_cluster
from tests.support import dashboard
from tests.support.commands import Command, ray_scratch, rows_of, run, summary_of
from tests.support.local import tiny_run
from tests.support.models import load_model
from tests.support.processes import listening, running, titled, wait_for
from tests.support.traces import slices_by_process

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.fixture
def scratch():
    with ray_scratch() as folder:
        yield folder


def spins(scratch, folder):
    """What OpenMP said that it read, as it was last loaded by the Policy and by each Learner worker."""
    workers = [path.read_text() for path in Path(scratch).glob("ray/session_latest/logs/worker-*.err")]
    logs = [(folder / "logs" / "policy.log").read_text(), *(log for log in workers if "RayTrainWorker" in log)]
    return [found[-1] for log in logs if (found := re.findall(r"GOMP_SPINCOUNT = '(\d+)'", log))]


def test_train_interrupt_resume_kill_evaluate_and_export(tiny, tmp_path, scratch, monkeypatch):
    for name in ("RAY_ADDRESS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RAY_TMPDIR", scratch)
    folder, arguments = tmp_path / "run", [*tiny_run(tiny, tmp_path), "run.steps=100000", "run.save_every=3"]

    showing = {"OMP_DISPLAY_ENV": "verbose"}
    overlapping = "learner.workers=2", "rollout.max_staleness=1"
    with Command("rollmesh", "train", *arguments, *overlapping, **showing) as command:
        command.wait_to_say("eval parity at step 4")
        processes = command.family()
        assert listening(processes) == {"127.0.0.1"}
        assert not [name for name in ("dashboard.py", "monitor.py", "DatasetManager") if titled(processes, name)]
        assert spins(scratch, folder) == ["1000"] * 3
        assert "Ray dashboard" not in command.output
        assert find_cluster() is None  # no other command would join it
        os.killpg(command.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert command.status() == 1
        assert "Traceback" not in command.output and "INFO" not in command.output
    wait_for(lambda: not running(processes), 30)
    stopped = summary_of(folder)
    assert stopped["status"] == "stopped"

    with Command("rollmesh", "train", *arguments, "learner.workers=1", "cluster.dashboard=true", **showing) as command:
        command.wait_to_say(f"step {stopped['steps'] + 7:6}/")
        assert f"resuming from {folder}/checkpoints/step-{stopped['steps']:06}" in command.output
        page, metrics = re.search(r"Ray dashboard: (\S+); metrics: (\S+)", command.output).groups()
        assert [job["entrypoint"] for job in dashboard.get(page, "/api/jobs/")] == ["rollmesh train run"]
        dashboard.wait_for_metrics(metrics, "run", {"reward_mean"})
        # Ray's three requests to clouds' metadata services all failed on the proxy's address, before any socket.
        log = Path(scratch, "ray", "session_latest", "logs", "dashboard.log").read_text()
        assert log.count("cloud provider metadata request: Proxy URL had unsupported scheme none") == 3
        assert spins(scratch, folder) == ["300000"] * 2  # OpenMP's default, now that the two take turns
        processes = command.family()
        assert listening(processes) == {"127.0.0.1"}
        command.process.kill()
    wait_for(lambda: not running(processes), 20)

    rows = {row["step"]: row for row in rows_of(folder)}
    assert [row["step"] for row in rows_of(folder)] == list(range(len(rows)))
    assert max(row["train/logprob_gap"] for step, row in rows.items() if step) < 1e-4

    run("rollmesh", "trace", folder, f"--out={tmp_path}/trace.json")
    traced = slices_by_process(tmp_path / "trace.json")
    assert {(process.split()[0], one["name"]) for process in traced for one in traced[process]} >= {
        *[("driver", "update"), ("episodes", "generating"), ("collector", "batch"), ("sessions", "step")],
        *[("policy", "sample"), ("policy", "load weights"), ("learner-0", "update"), ("learner-1", "update")],
    }

    run("rollmesh", "eval", f"run.dir={folder}", "--checkpoint=best")
    (again,) = rows_of(folder / "evals" / "1")
    assert again["step"] > 0 and again["eval/parity/reward_mean"] == rows[again["step"]]["eval/parity/reward_mean"]

    run("rollmesh", "export", f"run.dir={folder}", f"--out={tmp_path}/out")
    assert not load_model(tmp_path / "out").model.norm.weight.equal(load_model(tiny).model.norm.weight)
