"""The README's example and each file of examples/, as they stand, on a tiny model and without Ray."""

import json
import re
import runpy
import sys

import pyarrow
import pyarrow.parquet
import pytest

import rollmesh
from tests.support.chat_server import chat_server, completion
from tests.support.commands import ROOT, rows_of
from tests.support.datasets import ROWS, Played, call
from tests.support.models import load_model, make_model

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)
    sizes = ["run.steps=1", "rollout={n: 4, groups: 2, max_tokens: 6}", "eval.episodes=2", "engine.cache_gib=0.05"]
    return [f"model.path={model}", "cluster.local=true", *sizes]


@pytest.fixture
def example(quick, tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments, *quick, f"run.dir={tmp_path}/run"])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return rows_of(tmp_path / "run")[-1]

    return run


def test_every_example_is_run_here():
    own = (ROOT / "tests" / "test_examples.py").read_text()
    assert [path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}' not in own] == []


def test_the_readme(quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "train.parquet")
    train = rollmesh.train
    monkeypatch.setattr(rollmesh, "train", lambda model, **others: train(quick, **others))
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    exec(code, {"__name__": "__main__"})
    assert len([line for line in code.splitlines() if line]) == 5
    assert load_model(tmp_path / "my-model").config.model_type == "llama"


def test_a_data_set(example):
    row = example("dataset.py")
    parts = row["train/dataset/reward/exact"] + 0.1 * row["train/dataset/reward/brief"]
    assert row["train/reward_mean"] == pytest.approx(parts) and row["train/grad_norm"] > 0


def test_tools(example):
    assert example("tools.py")["train/dataset/reward/tool_calls"] == 0  # a random model writes none
    given = runpy.run_path(str(EXAMPLES / "tools.py"))
    thing = given["rows"][0]["thing"]
    replies = [[call("look", '{"box": 100}'), f"A {thing}."], " ".join(given["THINGS"])]
    played = Played(replies, dataset=given["rows"], rewards=given["found"], tools=given["look"])
    assert played.rewards == [1, 0] and played.episodes[0].turns[0].outcome.observation.text == thing


def test_a_group_judge(example):
    def rank(body):
        attempts = json.loads(body["messages"][-1]["content"])["attempts"]
        return completion(json.dumps({"scores": [place / 4 for place in range(len(attempts))]}))

    with chat_server(rank) as server:
        row = example("group_judge.py", server.url, "big")
    assert row["train/dataset/reward/judge"] == 0.375 and row["train/grad_norm"] > 0


def test_a_custom_loss(example):
    assert example("custom_loss.py", "tasks.parity={env: tests.support.plugins:Parity, max_turns: 2}")[
        "train/grad_norm"
    ]


def test_the_gsm8k_reward():
    rows = [{"data_source": "gsm8k", "prompt": "?", "reward_model": {"ground_truth": "1,200"}}]
    replies = ["So:\n#### 1200", "#### $1,200.\n", "#### 12", "#### 1200\nDone", "#### NUMBER"]
    played = Played(replies, dataset=rows, rewards=str(EXAMPLES / "gsm8k_reward.py:compute_score"))
    assert played.rewards == [1.2, 1.2, 0.2, 0, 0]
    assert [episode.success for episode in played.episodes] == [True, True, False, False, False]
