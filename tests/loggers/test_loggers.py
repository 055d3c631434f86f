"""The real loop, and the loggers' real processes. W&B is offline, or has a stand-in service."""

import io
import json
import os
import shutil
import struct
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from tensorboardX.proto.event_pb2 import Event

from rollmesh.loggers import driver
from rollmesh.loggers.cursor import SENT
from rollmesh.loop import Training
from rollmesh.utils.console import Console
from tests.support import wandb
from tests.support.components import MARKUP, few_shot_run
from tests.support.processes import family, running, title, wait_for
from tests.support.rig import Counter, Rig, configure
from tests.support.secrets import CONFIG, PLANTED, leaks

pytestmark = pytest.mark.slow

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name, value in wandb.private(tmp_path / "home").items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def service(offline, monkeypatch):
    with wandb.Service().serving() as service:
        for name, value in {"MODE": "online", "BASE_URL": service.url, "API_KEY": KEY}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield service


def rig_in(folder, *settings):
    return Rig(configure(f"run.dir={folder}", "run.loggers=[wandb]", "run.keep_best=false", *settings))


async def train(rig, before=lambda: None, after=lambda: None):
    """As `launch.train` does it."""
    run, config = rig.run, rig.config
    with run.folder.claimed("train", config):
        training = Training(run, run.folder.checkpoints.latest(run.console.warn))
        run.folder.write_config(config)
        with driver.logged(config, run.folder, run.console), run.summarised():
            before()
            await training.train(rig.collection, Counter())
            after()
    return rig.output.getvalue()


def lose_checkpoint(folder, step):
    shutil.rmtree(folder / "checkpoints" / f"step-{step:06d}")


def events(folder):
    for path in sorted((folder / "tensorboard").iterdir()):
        data, at = path.read_bytes(), 0
        while at < len(data):
            (length,) = struct.unpack_from("<Q", data, at)
            yield Event.FromString(data[at + 12 : at + 12 + length])
            at += length + 16


async def test_a_resumed_run_is_one_run_that_loses_no_figure_and_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("MY_TOKEN", f"{PLANTED}-variable")
    folder = tmp_path / "walking"
    config = {**CONFIG, "sights": ["start", f"<b>{CONFIG['api_key']}</b> {PLANTED}-variable", "end"]}
    settings = ["run={loggers: [wandb, tensorboard], save_every: 2}", f"tasks.walk.config={json.dumps(config)}"]
    first = rig_in(folder, *settings, "run.steps=3").trouble("step", ValueError(CONFIG), lambda count, _: count == 1)
    assert "wandb sync" in await train(first)
    lose_checkpoint(folder, 3)
    # This evaluates step 2, whose row has been sent, and does step 3 again with another result.
    second = rig_in(folder, *settings, "run.steps=4", "eval.every=2", "rollout.n=3")
    assert "warning: W&B" not in await train(second)

    logged, rows = wandb.history(folder), second.rows
    assert wandb.latest(logged) == rows and "eval/walk/success_rate" in rows[1]
    trained = [(one["step"], one["rollout/episodes"]) for one in logged if "train/reward_mean" in one]
    assert trained == [(1, 2), (2, 2), (3, 2), (3, 3), (4, 3)]
    records = list(wandb.records(folder))
    ((_, name, project),) = {(r.run.run_id, r.run.display_name, r.run.project) for r in records if r.HasField("run")}
    assert (name, project) == ("walking", "rollmesh")
    assert all("spent/episodes" in one for one in logged) and logged[-1]["spent/episodes"] == 2 + 2 + 3 + 3
    assert {r.metric.step_metric for r in records if r.metric.glob_name == "*"} == {"step"}
    assert not any(r.HasField("stats") or r.environment.args or r.environment.host for r in records)
    tables = [json.loads(path.read_text()) for path in folder.rglob("*.table.json")]
    shown = [dict(zip(table["columns"], row, strict=True)) for table in tables for row in table["data"]]
    assert sorted(one["step"] for one in shown) == [1, 1, 2, 2, 4, 4]
    assert all(one["reward"] == 2.5 and "<b>***</b>" in one["transcript"] for one in shown)

    values = [(event.step, value) for event in events(folder) for value in event.summary.value]
    scalars = [(step, value.tag, value.simple_value) for step, value in values if value.HasField("simple_value")]
    assert scalars == [(row["step"], key, pytest.approx(row[key])) for row in rows for key in list(row)[1:]]
    assert [step for step, value in values if value.tag.startswith("episodes/")] == [1, 2, 4]

    assert "***" in (folder / "episodes" / "faults-train-000001.jsonl").read_text()
    assert not leaks(tmp_path) and PLANTED not in first.output.getvalue()
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_components_and_earlier_messages_reach_both_loggers(tmp_path):
    folder = few_shot_run(path := tmp_path / "run", ["quiz", "openai/gsm8k"])
    config = configure(f"run.dir={path}", "run.loggers=[wandb, tensorboard]")
    with driver.logged(config, folder, Console(out := io.StringIO())):
        pass
    assert "warning" not in out.getvalue()
    (row,) = folder.rows
    assert (row["train/quiz/reward/brief"], row[f"eval/openai/gsm8k/reward/{MARKUP}"]) == (0.25, 3)
    assert wandb.latest(wandb.history(path)) == [row]
    table = json.loads(next(path.rglob("train*.table.json")).read_text())
    shown = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
    assert [(one["reward/exact"], one["reward/brief"]) for one in shown] == [(1, 0.25)] * 2 + [(0, None)] * 2
    assert "[user]\nWhich colour?\n\n[assistant]\nCrimson.\n\n[observation]\nAnd this?" in shown[0]["transcript"]
    assert "I call both.\n\n[tool]\nFirst result" in shown[0]["transcript"] and shown[0]["last_image"]

    values = {value.tag: value for event in events(path) for value in event.summary.value}
    assert {"step": 1} | {key: values[key].simple_value for key in row if key != "step"} == pytest.approx(row)
    (text,) = next(value for tag, value in values.items() if tag.startswith("episodes/train")).tensor.string_val
    assert b"reward 1 (calls 2.5, exact 1, " in text and b"Crimson." in text
    assert all(line.startswith(b"    ") for line in text.splitlines() if line)


@pytest.mark.extended
async def test_a_service_that_hangs_holds_up_nothing_and_gets_the_rest_later(tmp_path, service, monkeypatch):
    folder, processes = tmp_path / "run", []
    await train(rig_in(folder, "run.steps=2", "run.sample_episodes=0"))
    (folder / SENT).unlink()  # as when the host is lost: the service alone knows what it has

    def hung():
        asked = len(service.received)
        wait_for(lambda: len(service.received) > asked)
        processes.extend(one for one in psutil.Process().children(recursive=True) if "wandb" in title(one))

    service.answering.clear()
    with monkeypatch.context() as patch:
        patch.setattr(driver, "CLOSE_SECONDS", 0.2)
        stalled = rig_in(folder, "run.steps=4", "run.sample_episodes=0")
        assert "W&B did not take everything" in await train(stalled, before=hung)
    assert stalled.summary.items() >= {"status": "finished", "steps": 4}.items() and len(processes) == 2
    wait_for(lambda: not running(processes), 10)

    service.answering.set()
    assert f"W&B: {service.url}" in await train(rig_in(folder, "run.steps=4", "run.sample_episodes=0"))
    assert wandb.latest(service.history) == stalled.rows and len(service.ids) == 1
    assert [one["step"] for one in service.history] == [1, 2, 2, 3, 4]
    assert all(path in ("/graphql", "/upload") or path.endswith("/file_stream") for path, _ in service.received)


@pytest.mark.parametrize(
    ("missing", "remedy"), [("key", "wandb login"), ("valid key", "was refused"), ("package", "rollmesh[wandb]")]
)
async def test_what_is_missing_gets_a_warning(missing, remedy, tmp_path, service, monkeypatch):
    service.status = 401
    if missing == "key":
        monkeypatch.delenv("WANDB_API_KEY")
    if missing == "package":
        (tmp_path / "wandb.py").write_text("raise ImportError")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    output = await train(rig := rig_in(tmp_path / "run"))
    assert "warning: W&B is off" in output and remedy in output
    assert rig.summary["status"] == "finished" and bool(service.received) == (missing == "valid key")


_DRIVER = """
import pathlib, sys, time
from rollmesh.config import load_config
from rollmesh.utils.console import Console
from rollmesh.loggers.driver import logged
from rollmesh.store.folder import RunFolder

config, folder = load_config([], ["run.loggers=[wandb]"]), RunFolder(pathlib.Path(sys.argv[1]))
with folder.claimed("train", config):
    folder.write_config(config)
    with logged(config, folder, Console()):
        folder.record(1, {"train/reward_mean": 0.5})
        time.sleep(60)
"""


@pytest.mark.extended
def test_after_kill_9_no_process_waits_for_a_hanging_service(tmp_path, service):
    service.answering.clear()
    with subprocess.Popen([sys.executable, "-c", _DRIVER, tmp_path / "run"]) as process:
        try:
            wait_for(lambda: service.received)
            processes = family(process.pid)
            assert any("wandb-core" in title(one) for one in processes)
        finally:
            process.kill()
    try:
        wait_for(lambda: not running(processes), 20)
    finally:
        for one in processes:
            with suppress(psutil.NoSuchProcess):
                one.kill()
