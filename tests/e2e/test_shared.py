"""Runs that join a cluster as `ray start --head` makes it on two cores."""

import json
import re
import shutil
import signal
import time
from pathlib import Path

import httpx
import pyarrow
import pyarrow.parquet
import pytest

from rollmesh.config import load_config
from rollmesh.data.sources import SAMPLES
from rollmesh.rollout.schedule import Schedule
from rollmesh.store.files import read_lines
from tests.support import dashboard, plugins, wandb
from tests.support.audit import TURNS, Audit, LogWatcher
from tests.support.commands import DRY, ROOT, Cluster, rows_of, run, summary_of
from tests.support.engines import VLLM_ON_GPU, VLLM_SETTINGS, needs_vllm
from tests.support.imitation import chat, write_demos
from tests.support.local import tiny_run
from tests.support.machine import FakeMachine
from tests.support.models import make_model
from tests.support.processes import end_family, running, title, titled, wait_for
from tests.support.secrets import CONFIG, PLANTED, leaks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def started():
    with Cluster().started(jobs=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    """Every test also shows that its runs leave nothing behind."""
    yield started
    started.wait_until_clean()


@pytest.fixture
def vllm_cluster(request):
    """A CUDA build of vLLM needs a cluster with the GPU in it, which would move the other tests' models there too."""
    if VLLM_ON_GPU:
        with Cluster().started(gpus=1, jobs=True) as cluster:
            yield cluster
            cluster.wait_until_clean()
    else:
        yield request.getfixturevalue("cluster")


def task(name, env, **settings):
    return f"tasks.{name}={json.dumps({'env': f'tests.support.plugins:{env}', **settings})}"


@needs_vllm
def test_a_job_trains_on_verls_files_with_a_reward_whose_modules_bear_our_scripts_names(vllm_cluster, tiny, tmp_path):
    work = tmp_path / "work"
    shutil.copytree(ROOT / "jobs", work / "jobs")
    sample = [
        {
            "data_source": "sample",
            "prompt": [{"role": "user", "content": row["question"][:100]}],
            "reward_model": {"ground_truth": row["answer"].split()[-1]},
        }
        for row in read_lines(SAMPLES / "gsm8k.jsonl")
    ]
    for name, rows in {"train": sample[:20], "test": sample[20:25]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), work / f"{name}.parquet")
    (work / "common.py").write_text("import zlib\ndef form(text): return zlib.crc32(text.encode()) % 8 / 8")
    (work / "evaluate.py").write_text("def right(text, truth): return truth in text")
    (work / "reward.py").write_text(
        "import common, evaluate\n"
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    right, form = evaluate.right(solution_str, ground_truth), common.form(solution_str)\n"
        "    return {'score': right + form, 'acc': right, 'form': form}\n"
    )
    line = ["data.train_files=train.parquet", "data.val_files=test.parquet", "custom_reward_function.path=reward.py"]
    small = [f"model.path={tiny}", f"run.dir={tmp_path}/run", "run.steps=2", "rollout={n: 4, groups: 2, max_tokens: 4}"]
    small += VLLM_SETTINGS
    with vllm_cluster.job("submit", "--working-dir=.", "--", "python", "jobs/grpo.py", *line, *small, cwd=work) as job:
        assert job.status() == 0
        assert "Policy ready: vLLM" in job.output and "form 0." in job.output
    *_, last = rows_of(tmp_path / "run")
    assert (last["step"], last["eval/dataset/episodes"], last["rollout/faults"]) == (2, 5, 0)
    parts = last["train/dataset/reward/acc"] + last["train/dataset/reward/form"]
    assert last["train/reward_mean"] == pytest.approx(parts) and last["train/grad_norm"] > 0


@pytest.mark.extended
@needs_vllm
def test_a_job_with_vllm_and_a_plug_in_is_stopped_and_resubmitted(vllm_cluster, tiny, tmp_path):
    work, folder = tmp_path / "work", tmp_path / "rollmesh" / "runs" / "mine"
    shutil.copytree(ROOT / "jobs", work / "jobs")
    shutil.copy(plugins.__file__, work / "my_envs.py")
    (work / "serve.py").write_text("raise SystemExit('this shadows nothing')")
    (tmp_path / ".ray").symlink_to(Path.home() / ".ray")  # the job gets another home, and needs Ray's token there
    own = ["tasks.parity.env=my_envs:Parity", "run.dir=runs/mine", "engine.name=vllm", "run.save_every=1"]
    own += ["run.loggers=[console,wandb]", *VLLM_SETTINGS]

    def submit(name, steps):
        home = json.dumps({"env_vars": {"HOME": str(tmp_path), **wandb.private(tmp_path / "wandb")}})
        options = [f"--submission-id={name}", "--working-dir=.", f"--runtime-env-json={home}"]
        script = ["python", "jobs/grpo.py", *tiny_run(tiny, tmp_path), *own, f"run.steps={steps}"]
        return vllm_cluster.job("submit", *options, "--", *script, cwd=work)

    with submit("first", 100_000) as job:
        job.wait_to_say("eval parity at step 4")
        assert f"Policy ready: vLLM, {'cuda' if VLLM_ON_GPU else 'cpu'}, float32" in job.output
        dashboard.check_names(vllm_cluster.jobs, "mine")
        assert dashboard.get(vllm_cluster.jobs, "/api/jobs/first")["status"] == "RUNNING"
        exported = dashboard.wait_for_metrics(vllm_cluster.metrics, "mine", dashboard.charted() - dashboard.OF_TROUBLE)
        assert exported["sampled_tokens_total"] > 0 and exported["step"] >= 1
        rewards = [row["train/reward_mean"] for row in read_lines(folder / "metrics.jsonl")[1:]]
        assert pytest.approx(exported["reward_mean"]) in rewards
        with vllm_cluster.job("stop", "first") as stop:
            assert stop.status() == 0
    vllm_cluster.wait_until_clean()
    stopped = summary_of(folder)
    assert stopped["status"] == "stopped" and stopped["up_since"]

    with submit("second", stopped["steps"] + 3) as job:
        assert job.status() == 0
        assert f"resuming from {folder}/checkpoints/" in job.output
    rows = rows_of(folder)
    assert [row["step"] for row in rows] == list(range(stopped["steps"] + 4))
    assert max(row["train/logprob_gap"] for row in rows[1:]) < 1e-4
    logged = {row["step"]: row for row in wandb.latest(wandb.history(folder))}
    assert all(row.items() <= logged[row["step"]].items() for row in rows)
    assert len({record.run.run_id for record in wandb.records(folder) if record.HasField("run")}) == 1


def test_two_runs_share_the_cluster_and_take_turns_at_its_machines(cluster, tmp_path):
    log, stall = tmp_path / "log", tmp_path / "stall"
    stall.touch()
    machines = [{"name": f"shared-{name}", "config": {"machine": name}} for name in "ab"]
    arguments = [*DRY, task("desk", "Logged", config={"log": str(log), "stall": str(stall)}, machines=machines)]
    with (
        cluster.train(*arguments, "run.steps=1", f"run.dir={tmp_path}/one", OWNER="one") as one,
        cluster.train(*arguments, "run.steps=1", f"run.dir={tmp_path}/two", OWNER="two") as two,
    ):
        one.wait_to_say("Policy ready")
        two.wait_to_say("Policy ready")
        wait_for(lambda: len(titled(cluster.processes(), "Session")) == 4)

        # Before any step has ended: 32 episodes a run, of which the two machines serve two in all.
        def queues():
            found = [dashboard.metrics(cluster.metrics, run) for run in ("one", "two")]
            return [sum(one.get(key, 0) for one in found) for key in ("queue_depth:lease", "machine_busy")]

        wait_for(lambda: queues() == [62, 2], 60)
        viewers = {name: re.search(r"viewer: (\S+)", job.output)[1] for name, job in (("one", one), ("two", two))}
        for name, url in viewers.items():
            page = httpx.get(url, follow_redirects=True, trust_env=False, timeout=60)
            assert url.startswith("http://127.0.0.1:") and f"Overview · {name}" in page.text and "running" in page.text
        stall.unlink()
        assert (one.status(), two.status()) == (0, 0)
    lines = [line.split() for line in log.read_text().splitlines()]
    assert len(lines) == 2 * 2 * 32
    for machine in "ab":
        events = [line[1:] for line in lines if line[0] == machine]
        assert [["begin", *end[1:]] for end in events[1::2] if end[0] == "end"] == events[::2]
        owners = "".join(owner[0] for _, _, owner in events[::2])
        assert "oto" in owners and "tot" in owners


@pytest.mark.extended
def test_after_kill_9_the_app_goes_and_the_machine_is_free(cluster, tmp_path):
    log, stall = tmp_path / "log", tmp_path / "stall"
    stall.touch()
    desk = task("desk", "Logged", config={"log": str(log), "stall": str(stall)}, machines=[{"name": "vm", "settle": 1}])
    arguments = [*DRY, desk, "run.steps=1", "rollout={n: 2, groups: 1}", f"run.dir={tmp_path}/run"]
    with cluster.train(*arguments) as command:
        command.wait_until(log.exists)
        command.process.kill()
    cluster.wait_until_clean()
    assert [line.split()[1] for line in log.read_text().splitlines()] == ["begin", "end"]
    stall.unlink()
    with cluster.train(*arguments) as command:
        assert command.status() == 0
    assert summary_of(tmp_path / "run").items() >= {"status": "finished", "episodes": 2, "faults": 0}.items()


@pytest.mark.extended
def test_an_environment_that_ends_or_blocks_its_process_costs_a_retry_at_most(cluster, tmp_path):
    tasks = [
        task("exits", "Unruly", config={"does": "exit", "once": f"{tmp_path}/exited"}),
        task("blocks", "Unruly", config={"does": "block", "once": f"{tmp_path}/blocked"}, timeouts={"step": 3}),
        task("wrecks", "Unruly", config={"does": "exit"}, on_crash="fail", isolated=True),
    ]
    with cluster.train(*DRY, *tasks, "run.steps=1", "rollout={n: 2, groups: 1}", f"run.dir={tmp_path}/run") as command:
        assert command.status() == 0
    episodes = map(json.loads, (tmp_path / "run/episodes/train-000001.jsonl").read_text().splitlines())
    expected = [("exits", "done", 1.0), ("blocks", "done", 1.0), ("wrecks", "crash", 0.0)]
    assert [(one["task"], one["stop"], one["reward"]) for one in episodes] == [one for one in expected for _ in "12"]
    assert summary_of(tmp_path / "run")["faults"] >= 6


@pytest.mark.extended
def test_code_that_uses_alarms_blocks_or_leaks_scores_as_it_does_alone(cluster, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "sleeps": 0}')
    rows = {"path": f"{tmp_path}/rows.jsonl", "rewards": ["tests.support.habits:guarded"]}
    blocker = "tests.support.habits:Blocker"
    tasks = {
        "alarm": {"env": "tests.support.habits:Alarm"},
        "reward": {"env": "dataset", "config": rows},
        "blocks": {"env": blocker, "config": {"block": 0.2, "turns": 4}, "timeouts": {"episode": 1.5}},
        "leaks": {"env": blocker, "config": {"block": 0, "turns": 1}, "isolated": True, "max_concurrent": 1},
    }
    settings = f"tasks={json.dumps(tasks)}", "run.steps=2", "rollout={n: 3, groups: 1}", f"run.dir={tmp_path}/run"
    with cluster.train(*DRY, *settings) as command:
        assert command.status() == 0
    for row in rows_of(tmp_path / "run"):
        assert [row[f"train/{name}/reward_mean"] for name in tasks] == [2, 1, 1, 1]
    episodes = [
        json.loads(line) for path in (tmp_path / "run/episodes").iterdir() for line in path.read_text().splitlines()
    ]
    assert summary_of(tmp_path / "run")["faults"] == 0

    def processes(task, *steps):
        return {one["turns"][0]["info"]["pid"] for one in episodes if one["task"] == task and one["step"] in steps}

    assert (len(processes("blocks", 2)), len(processes("leaks", 1, 2))) == (3, 6)


@pytest.mark.extended
def test_an_agent_that_gives_up_on_a_request_does_not_wait_for_its_reply(cluster, tmp_path):
    agent = {"env": "tests.support.habits:impatient", "config": {"folder": str(tmp_path)}, "max_turns": 3}
    settings = f"tasks.a={json.dumps(agent)}", "model.max_context=500", "rollout={n: 2, groups: 1}", "run.steps=1"
    with cluster.train(*DRY, *settings, f"run.dir={tmp_path}/run") as command:
        command.wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        (policy,) = titled(cluster.processes(), ":Policy")
        policy.suspend()
        try:
            (tmp_path / "frozen").touch()
            wait_for(lambda: len(list(tmp_path.glob("answered-*"))) == 2, 20)
        finally:
            policy.resume()
        assert command.status() == 0
    (row,) = rows_of(tmp_path / "run")
    assert (row["train/reward_mean"], row["rollout/episode_length"], row["rollout/faults"]) == (1, 2, 0)


def test_a_run_heals_and_plays_no_finished_episode_again(cluster, tiny, tmp_path):
    folder = tmp_path / "run"
    with FakeMachine.started() as server, LogWatcher(folder).watching() as log:
        desk = {"env": "tests.support.audit:Witnessed", "config": {"port": server.port}, "max_turns": TURNS}
        settings = [*tiny_run(tiny, tmp_path), f"tasks.parity={json.dumps(desk)}", "eval.every=0"]
        settings += ["run={steps: 8, save_every: 3}"]

        def kill(*parts):
            return lambda _: [one.kill() for part in parts for one in titled(cluster.processes(), part)]

        with cluster.train(*settings, OWNER="job") as command:
            command.spin_until(lambda: "step 4/" in command.output)
            server.trap("score", "job", kill("RayTrainWorker", "Collector", "WeightStore"))()
            assert command.status() == 0
            assert "redid the update of step 4" in command.output and "Traceback" not in command.output
    audit = Audit(folder, Schedule(load_config([], settings), {"parity": None}), {"parity": server.log})
    assert not [*audit.scored_faults(), *audit.played_again(log.seen), *audit.litter()]
    assert [row["step"] for row in rows_of(folder)] == list(range(1, 9))
    assert summary_of(folder).items() >= {"status": "finished", "episodes": 64, "restarts": 3}.items()
    assert rows_of(folder)[-1]["train/logprob_gap"] < 1e-4


@pytest.mark.extended
def test_the_death_of_one_collector_leaves_the_episodes_of_the_other_alone(cluster, tmp_path):
    task = "tasks.slow={env: tests.support.plugins:Parity, max_turns: 2, max_concurrent: 4, config: {seconds: 3}}"
    settings = [task, "rollout={n: 2, groups: 2}", "cluster.collectors=2", f"run={{dir: {tmp_path}, steps: 2}}"]
    with cluster.train(*DRY, *settings) as command:
        command.wait_to_say("step 1/")
        first, _ = titled(cluster.processes(), "ray::Collector")
        first.kill()
        assert command.status() == 0
    assert summary_of(tmp_path).items() >= {"episodes": 8, "faults": 0, "restarts": 1}.items()


@pytest.mark.extended
def test_a_run_outlives_its_replicas_and_names_a_learner_that_it_may_not_replace(cluster, tiny, tmp_path):
    settings = *tiny_run(tiny, tmp_path), "run.steps=100000", "eval.every=0", "faults.restarts=1"
    with cluster.train(*settings) as command:
        command.wait_to_say("step      2/")
        for part in (":Policy", ":EnvProxy"):
            (replica,) = titled(cluster.processes(), part)
            replica.kill()
            later = f"step {len(rows_of(tmp_path / 'run')) + 4:6}/"
            command.wait_to_say(later)
        killed = []
        while command.process.poll() is None:
            for worker in set(titled(cluster.processes(), "RayTrainWorker")) - set(killed):
                time.sleep(2)  # Train itself replaces a worker that dies before its work begins
                worker.send_signal(signal.SIGKILL)
                killed.append(worker)
            time.sleep(0.1)
        assert command.status() == 1 and "Traceback" not in command.output
        assert re.search("a Learner worker died: .*1 restart.* no progress", command.output)
    assert not running(killed)
    summary = summary_of(tmp_path / "run")
    assert (summary["status"], summary["dropped"], summary["diagnoses"][0]["name"]) == ("failed", 0, "cannot_heal")
    assert max(row["train/logprob_gap"] for row in rows_of(tmp_path / "run")) < 1e-4


@pytest.mark.extended
def test_a_run_shows_its_faults_but_no_secret_and_a_frozen_collector_does_not_hang_it(cluster, tmp_path):
    config = {**CONFIG, "once": f"{tmp_path}/once"}
    careless = {"env": "tests.support.secrets:Careless", "config": config, "machines": [{"name": "pc", "settle": 0}]}
    settings = [f"tasks.a={json.dumps(careless)}", "rollout={n: 2, groups: 1}", "run.name=careless"]
    with cluster.train(*DRY, *settings, "run.steps=100000", "faults.patience=0", f"run.dir={tmp_path}/run") as command:
        command.wait_to_say("step      1/")
        assert dashboard.wait_for_metrics(cluster.metrics, "careless", dashboard.OF_TROUBLE)["faults_total"] == 1
        assert "rollmesh train careless" in [job["entrypoint"] for job in dashboard.get(cluster.jobs, "/api/jobs/")]
        (collector,) = titled(cluster.processes(), "Collector")
        collector.suspend()
        try:
            command.wait_until(lambda: not running([collector]))
            command.wait_to_say(f"step {len(rows_of(tmp_path / 'run')) + 2:6}/")
        finally:
            end_family(collector.pid)
        command.process.terminate()
        assert command.status() == 1
        assert "the Collector gave no answer within 15 s" in command.output
        assert "ValueError" in command.output and PLANTED not in command.output
    log = (tmp_path / "run" / "logs" / "sessions.log").read_text()
    assert all(word in log for word in ("printed", "logged", "echoed", "Traceback")) and not leaks(tmp_path / "run")


def test_a_plan_that_can_never_be_scheduled_fails_at_once(cluster, tmp_path):
    with cluster.train(*DRY, "engine.replicas=30", f"run.dir={tmp_path}/run") as command:
        assert command.status() == 2
        assert "3 in all, and the cluster can have 2" in command.output


def test_a_wrong_token_is_bad_input(cluster, tmp_path):
    with cluster.train(*DRY, f"run.dir={tmp_path}/run", RAY_AUTH_TOKEN="another") as command:
        assert command.status() == 2
        assert "needs its token" in command.output


@pytest.mark.extended
def test_two_workers_learn_in_a_browser_from_demonstrations_a_teacher_and_replay(cluster, tiny, tmp_path):
    demos = write_demos(tmp_path / "demos.jsonl", chat("Focus into the textbox.", "click 1"))
    settings = [
        *tiny_run(tiny, tmp_path),
        "tasks.parity={env: miniwob, config: {tasks: focus-text}, max_turns: 1, reply_prefix: 'click ', max_tokens: 1}",
        f"data.demos={demos}",
        "imitation={warmup_steps: 2, warmup_lr: 0.01}",
        f"teacher={{path: {make_model(tmp_path / 'teacher', seed=1)}, coef: 0.01}}",
        "replay={successes: 1, updates: 1}",
        "selection.candidates=2",
        "rollout.max_staleness=1",
        "learner.workers=2",
        "run.steps=6",
    ]
    with cluster.train(*settings) as command:
        command.wait_to_say("step 3/")
        browsers = [one for one in running(cluster.processes()) if "chromium" in title(one)]
        assert command.status() == 0, command.output
    rows = rows_of(tmp_path / "run")
    assert [row["rollout/episodes"] for row in rows[1:]] == [0, 0, 8, 8, 8, 8]
    assert all(row["train/teacher_kl"] and row["train/logprob_gap"] < 1e-4 for row in rows[3:])
    assert rows[2]["train/imitation_loss"] < rows[1]["train/imitation_loss"]
    assert browsers
    wait_for(lambda: not running(browsers))


@pytest.mark.extended
def test_a_janitor_ends_though_its_driver_was_killed_while_it_started(cluster):
    program = """
import asyncio, contextlib, os, ray
from rollmesh.actors.weight_store import StoredWeights, WeightStore
from rollmesh.cluster.serve_app import start_janitor
ray.init()
with contextlib.suppress(TimeoutError):
    asyncio.run(asyncio.wait_for(start_janitor("gone", StoredWeights(WeightStore.remote()), 1), 0.1))
os._exit(0)
"""
    run("python", "-c", program, RAY_ADDRESS=cluster.address, **cluster.variables)
    wait_for(lambda: titled(cluster.processes(), "Janitor"), 60)
    cluster.wait_until_clean()
