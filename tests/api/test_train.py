"""`rollmesh.train` and `rollmesh.evaluate` in local mode. tests/e2e/test_notebook.py has them on Ray."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import zlib

import httpx
import pytest
import torch

import rollmesh
from rollmesh import Env, InputError, Observation, Outcome, RunError
from rollmesh.serve import viewer
from tests.support.commands import ROOT, rows_of, summary_of
from tests.support.datasets import DRY, ROWS, exact
from tests.support.engines import VLLM_SETTINGS, needs_vllm
from tests.support.models import load_model
from tests.support.processes import wait_for

SUMS = [{"prompt": f"Say {number}.", "answer": str(number)} for number in range(20)]


def checksum(completion):
    return zlib.crc32(completion.encode()) % 8 / 8


@pytest.fixture
def small(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"rollout": {"n": 4, "groups": 2, "max_tokens": 4}, "eval": {"episodes": 2}, "run": {"steps": 2}}
    return [sizes, {"model.path": tiny, "engine.cache_gib": 0.05, "optim.lr": 1e-3}, "cluster.local=true"]


@pytest.mark.slow
def test_a_run_trains_exports_and_is_evaluated_and_the_process_is_as_it_was(small, tiny, tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return (
            handlers,
            sys.stdout,
            sys.stderr,
            sys.breakpointhook,
            os.fstat(1).st_ino,
            {**os.environ},
            gc.get_threshold(),
        )

    def visit(step):
        (logs,) = tmp_path.glob("runs/*/logs")
        pages.append(httpx.get(viewer.address(logs), follow_redirects=True, timeout=60).status_code)

    before, pages, threads = state(), [], set(threading.enumerate())
    run = rollmesh.train(small, dataset=SUMS, rewards=checksum, callbacks=visit)
    assert state() == before and pages == [200, 200]
    ours = {"engine", "viewer", "learner_0"}
    wait_for(lambda: not any(one.name in ours for one in set(threading.enumerate()) - threads), 10)
    assert run.metrics == rows_of(run.folder) and run.summary == summary_of(run.folder)
    assert [row["step"] for row in run.metrics] == [0, 1, 2] and run.summary["status"] == "finished"
    assert max(row["train/logprob_gap"] for row in run.metrics[1:]) < 1e-5

    run.export("model")
    assert not load_model(tmp_path / "model").model.norm.weight.equal(load_model(tiny).model.norm.weight)
    with pytest.raises(InputError, match="already exists"):
        run.export("model")

    key = "eval/dataset/reward/checksum"
    (again,) = rollmesh.evaluate({"run": {"dir": run.folder}}, rewards=checksum).metrics
    assert (again["step"], again[key], again["eval/dataset/episodes"]) == (2, run.metrics[-1][key], 2)
    (whole,) = rollmesh.evaluate([*small, "eval.episodes=99"], model="model", dataset=SUMS, rewards=checksum).metrics
    assert whole["eval/dataset/episodes"] == len(SUMS)


@pytest.mark.slow
def test_the_same_call_resumes_and_another_reward_is_another_run(small, capsys):
    def fail(step):
        return 1 / (step - 1)

    with pytest.raises(RunError, match="callback fail failed at step 1: ZeroDivisionError"):
        rollmesh.train(small, dataset=SUMS, rewards=checksum, callbacks=fail)
    first = rollmesh.train(small, dataset=SUMS, rewards=checksum)
    assert f"resuming from {first.folder}/checkpoints/step-000001" in capsys.readouterr().out

    second = rollmesh.train(small, dataset=SUMS, rewards=lambda completion: 2)
    assert second.folder != first.folder and second.summary["reward_mean"] == 2
    with pytest.raises(InputError, match="holds a finished run, which had another lambda"):
        rollmesh.train([*small, f"run.dir={second.folder}"], dataset=SUMS, rewards=lambda completion: 3)


@pytest.fixture
def dry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return [*DRY, "run.steps=1", "rollout={n: 3, groups: 1}"]


@pytest.mark.slow
def test_an_edit_of_a_named_reward_or_of_a_file_in_a_folder_is_another_run(dry, tmp_path):
    def train(answer, score, *settings):
        (tmp_path / "rows/train.csv").write_text(f"prompt,answer\na,{answer}\nb,{answer}")
        (tmp_path / "reward.py").write_text(f"def score(answer): return int(answer) * {score}")
        return rollmesh.train([*dry, *settings], dataset="rows", rewards="reward.py:score")

    (tmp_path / "rows").mkdir()
    runs = [train(1, 1), train(2, 1), train(2, 3), train(1, 1)]
    assert [run.summary["reward_mean"] for run in runs] == [1, 2, 6, 1] and runs[0].folder == runs[3].folder
    with pytest.raises(InputError, match="holds a finished run, which had another score"):
        train(1, 5, f"run.dir={runs[0].folder}")


@pytest.mark.slow
def test_a_run_is_evaluated_on_new_rows_if_it_is_given_any(dry):
    def rows(*answers):
        return [{"prompt": "?", "answer": answer} for answer in answers]

    def given(answer):
        return answer

    def evaluated(**data):
        result = rollmesh.evaluate({"run.dir": run.folder}, rewards=given, **data)
        return result.metrics[0]["eval/dataset/reward_mean"]

    run = rollmesh.train(dry, dataset=rows(1, 1), eval_dataset=rows(2), rewards=given)
    assert [evaluated(), evaluated(dataset=rows(1, 1)), evaluated(dataset=rows(3, 5))] == [2, 2, 4]


@pytest.mark.slow
def test_a_rewards_semaphore_serves_one_run_after_another(dry):
    one_at_a_time = asyncio.Semaphore(1)

    async def patient(completion):
        async with one_at_a_time:
            return await asyncio.sleep(0.02, 1)

    runs = [rollmesh.train([*dry, f"run.seed={seed}"], dataset=SUMS, rewards=patient) for seed in range(2)]
    assert [run.summary["faults"] for run in runs] == [0, 0]


@pytest.mark.slow
def test_a_callback_sees_each_step_and_may_end_the_run(small):
    seen = []

    async def note(step, metrics, groups):
        seen.append((step, metrics["step"], sum(len(group.episodes) for group in groups)))
        return len(seen)  # which is no request

    settings = [*small, "run.steps=50", "rollout.max_staleness=1"]
    run = rollmesh.train(settings, dataset=SUMS, rewards=checksum, callbacks=[lambda step: step == 2, note])
    assert seen == [(1, 1, 8), (2, 2, 8)] and run.summary["eval"]["dataset"]["step"] == 2
    assert (run.folder / "checkpoints/step-000002").is_dir() and run.summary["status"] == "finished"


@pytest.mark.slow
def test_ctrl_c_saves_and_then_raises(small, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        interrupt = lambda: signal.raise_signal(signal.SIGINT)  # noqa: E731
        rollmesh.train([*small, "run.steps=50", "run.dir=run"], dataset=SUMS, rewards=checksum, callbacks=interrupt)
    assert summary_of(tmp_path / "run")["status"] == "stopped" and (tmp_path / "run/checkpoints/step-000001").is_dir()


def test_an_environment_learns_each_step(tmp_path):
    seen = set()

    class Ladder(Env):
        async def reset(self, seed):
            seen.add(tuple(vars(self.training_progress).values()))
            return Observation("Climb.")

        async def step(self, reply):
            return Outcome(Observation(""), done=True)

    rollmesh.train([*DRY, f"run={{dir: {tmp_path}/run, steps: 2}}", "eval.every=2"], env=Ladder)
    assert seen == {(0, 2, True), (1, 2, False), (2, 2, False), (2, 2, True)}


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["model.dtype=bfloat16", "learner.backend=deepspeed"])
def test_a_learner_that_needs_a_process_group_makes_and_ends_its_own(small, setting):
    run = rollmesh.train([*small, setting], dataset=SUMS, rewards=checksum)
    assert run.metrics[-1]["train/grad_norm"] > 0 and not torch.distributed.is_initialized()


@pytest.mark.slow
def test_long_prompts_are_refused_or_left_out_on_both_sides(small):
    rows = [row | {"prompt": row["prompt"] + "!?" * 40 * (number % 2)} for number, row in enumerate(SUMS)]
    settings = [*small, "tasks.dataset.max_prompt_tokens=60", "eval.episodes=9", "rollout.groups=8"]
    data = {"dataset": rows[:16], "eval_dataset": rows[16:], "rewards": lambda answer: int(answer) % 2}
    with pytest.raises(InputError, match=r"10 of 20 prompts have more than 60 tokens .* such as item 1\."):
        rollmesh.train(settings, **data)
    last = rollmesh.train([*settings, "tasks.dataset.long_prompts=skip"], **data).metrics[-1]
    assert (last["train/reward_max"], last["eval/dataset/reward_mean"], last["eval/dataset/episodes"]) == (0, 0, 2)


LOCK = threading.Lock()


def holding(lock):
    return lambda completion: float(lock.locked())


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ([], {"dataset": ROWS, "rewards": holding(LOCK)}, "lambda cannot be sent to a worker .*_thread.lock"),
        ([], {"loss": lambda logprobs: logprobs.mean()}, "loss lambda"),
        ([], {"loss": lambda logits: logits}, "loss lambda: nothing fills its parameter 'logits'"),
        ([], {"advantage": lambda rewards: rewards}, "nothing fills its parameter 'rewards'"),
        ([], {"callbacks": lambda trainer: None}, "callback lambda: nothing fills its parameter 'trainer'"),
        ([], {"rewards": exact}, "rewards: give a dataset too"),
        ([], {"env": "sokoban", "rewards": exact}, "cannot go with env"),
        ([], {"model": torch.nn.Linear(1, 1)}, "model should be a name on the hub or a folder, not a Linear"),
        (["data.train=[maze]"], {"dataset": ROWS, "rewards": exact}, "data.train leaves out the task dataset"),
        ([{"optim": {"lr": {1e-3}}}], {}, "optim.lr: a config holds plain values and functions, and no set"),
        ([{"optim": {"rate": 1}}], {}, "unknown key optim.rate"),
        (["cluster.local=true", "engine.attach=shared"], {}, "engine.attach needs Ray"),
        (["cluster.local=true", "tasks.maze.isolated=true"], {}, "needs a process for each episode"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_or_a_folder_is_touched(config, arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rollmesh.train([f"run.dir={tmp_path}/run", "model.path=/absent", *config], **arguments)
    assert not (tmp_path / "run").exists()


SCRIPT = """
import sys
sys.modules["ray"] = None  # as on a machine that lacks it
import rollmesh

def reward(completion, answer):
    {}
    return len(completion)

for seed in range({}):
    run = rollmesh.train([*sys.argv[1:], f"run.seed={{seed}}"], dataset={}, rewards=reward)
print("gap", run.metrics[-1].get("train/logprob_gap"))
"""


def script(folder, *arguments, line="pass", runs=1, stdin=""):
    (folder / "script.py").write_text(SCRIPT.format(line, runs, SUMS))
    command = [sys.executable, "script.py", *arguments]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=variables, input=stdin, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_script_stops_at_each_breakpoint_in_turn_and_needs_no_ray(tmp_path):
    settings = [*DRY, "run.steps=1", "rollout={n: 3, groups: 1}"]
    output = script(tmp_path, *settings, line="breakpoint()", stdin="p 'saw ' + completion\nc\n" * 3)
    assert output.count("reward()\n-> return len(completion)\n(Pdb) 'saw x'\n(Pdb) ") == 3


@pytest.mark.slow
@pytest.mark.extended
@needs_vllm
def test_vllm_starts_twice_in_one_process_and_needs_no_ray(tiny, tmp_path):
    settings = [f"model.path={tiny}", "cluster.local=true", "engine={name: vllm, cache_gib: 0.1}", "run.steps=2"]
    settings += VLLM_SETTINGS
    output = script(tmp_path, *settings, "rollout={n: 4, groups: 1, max_tokens: 4}", "eval.every=0", runs=2)
    assert output.count("Policy ready: vLLM") == 2 and float(output.split()[-1]) < 1e-4
