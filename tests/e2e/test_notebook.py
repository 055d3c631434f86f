"""Training again and again in one real Jupyter kernel, with Ray and without."""

import ast
import os
import sys

import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from tests.support.commands import ray_scratch
from tests.support.processes import family, running, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SETUP = """
import os, signal, sys, zlib
import rollmesh

def state():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.stdout, sys.stderr, dict(os.environ)

def train(*settings, **more):
    before = state()
    sizes = {"rollout": {"n": 4, "groups": 2, "max_tokens": 4}, "eval.every": 0, "engine.name": "transformers"}
    rows = [{"prompt": f"Say {number}.", "answer": number} for number in range(20)]
    run = rollmesh.train([sizes, *settings], model=MODEL, dataset=rows, rewards=[reward, place], tools=add, **more)
    assert state() == before
    return {"folder": str(run.folder), **run.metrics[-1], "steps": [row["step"] for row in run.metrics]}

def add(a: int, b: int):
    return a + b

def place(completions, trainer_state):
    return [trainer_state.global_step + at / 2 for at in range(len(completions))]

def constant(logprobs):
    import ray.train
    return logprobs.new_full(logprobs.shape, ray.train.get_context().get_world_size() if os.getpid() != KERNEL else 0)

KERNEL = os.getpid()
"""
REWARD = "def reward(completion, answer): return {{'score': {}, 'here': os.getpid() == KERNEL}}"


class Notebook:
    def __init__(self, client):
        self.client, self.output = client, ""

    def run(self, code):
        """The value of the cell's last line."""
        self.output, values = "", []

        def hear(message):
            content = message["content"]
            self.output += content.get("text", "") + "\n".join(content.get("traceback", ()))
            values.extend(content.get("data", {}).values())

        reply = self.client.execute_interactive(code, output_hook=hear, timeout=380)
        print(self.output)
        assert reply["content"]["status"] == "ok"
        return ast.literal_eval(values[-1]) if values else None


@pytest.fixture
def kernel(tmp_path):
    manager = KernelManager(transport="ipc")
    manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    with ray_scratch() as scratch:
        manager.ip = f"{scratch}/kernel"
        manager.start_kernel(cwd=tmp_path, env=os.environ | {"RAY_TMPDIR": scratch, "IPYTHONDIR": scratch})
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(120)
            yield Notebook(client), manager.provisioner.process.pid
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.mark.timeout(900)
def test_train_change_a_reward_and_train_again_in_both_modes(kernel, tiny):
    notebook, pid = kernel
    reward, here = "train/dataset/reward/reward", "train/dataset/reward/here"
    notebook.run(f"MODEL = {tiny!r}\n{SETUP}")
    notebook.run(REWARD.format(1))
    first = notebook.run("train('cluster.local=true', 'run.steps=1')")
    notebook.run(REWARD.format(2))
    second = notebook.run("train('cluster.local=true', 'run.steps=1')")
    assert (first[reward], second[reward], second[here]) == (1, 2, 1) and first["folder"] != second["folder"]
    assert notebook.run("'ray' in sys.modules") is False

    third = notebook.run("train('run.steps=2')")
    assert f"resuming from {second['folder']}/checkpoints/step-000001" in notebook.output
    assert (third["steps"], third[reward], third[here], third["train/dataset/reward/place"]) == ([1, 2], 2, 0, 1.75)
    assert third["train/grad_norm"] > 0 and third["train/logprob_gap"] < 1e-4
    assert "INFO" not in notebook.output and "Traceback" not in notebook.output

    notebook.run(REWARD.format(3))
    fourth = notebook.run("train('run.steps=1', 'learner.workers=2', loss=constant)")
    assert (fourth[reward], fourth["train/grad_norm"], fourth["train/loss"]) == (3, 0, pytest.approx(2))
    fifth = notebook.run("train('run.steps=2', 'cluster.local=true', loss=constant)")
    assert (fifth["folder"], fifth["steps"]) == (fourth["folder"], [1, 2])
    wait_for(lambda: running(family(pid)) == [psutil.Process(pid)], 30)
