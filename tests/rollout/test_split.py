"""What a run trained on and evaluated is read from its stored episodes, by the text of their questions."""

import io
import json
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh import Env, Observation, Outcome
from rollmesh.cluster import launch
from rollmesh.config import Task, load_config
from rollmesh.envs.text import gsm8k
from rollmesh.errors import InputError
from rollmesh.rollout.split import Lineage, Splits, keys_of
from rollmesh.store.splits import read_splits, write_splits
from rollmesh.utils.console import Console

TASKS = {
    "gsm8k": "{env: gsm8k, holdout: 0.25, max_turns: 1, config: {dataset_path: rows.jsonl}}",
    "dataset": "{env: dataset, holdout: 0.25, config: {path: rows.jsonl, prompt_key: question, rewards: ["
    "'tests.support.datasets:exact']}}",
    "numbered": f"{{env: '{__name__}:Numbered', holdout: 0.25}}",
}


class Numbered(Env):
    """It has no `row_ids`."""

    @classmethod
    def size(cls, config):
        with open("rows.jsonl") as file:
            return len(file.readlines())

    def reset(self, seed):
        return Observation(f"<{seed}>")

    def step(self, reply):
        return Outcome(Observation(""), done=True)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gsm8k, "problems_of", gsm8k.problems_of.__wrapped__)  # as in a new process


def write(numbers, name="rows.jsonl"):
    with open(name, "w") as file:
        for index, number in enumerate(numbers):
            print(json.dumps({"question": f"What is <{number}>?", "answer": "1", "index": index}), file=file)


def config_of(task, steps, *more):
    settings = "engine={name: scripted, replies: ['1']}", "cluster.local=true", "rollout={n: 2, groups: 16}"
    run = f"run={{dir: run, steps: {steps}, viewer: false}}"
    return load_config(overrides=[f"tasks.a={TASKS[task]}", *settings, "eval.every=1", run, *more])


def train(task, steps, *more):
    launch.train(config_of(task, steps, *more), Console(said := io.StringIO()))
    return said.getvalue()


def played(folder, pattern):
    lines = [
        line for path in sorted(folder.glob(f"episodes/{pattern}.jsonl")) for line in path.read_text().splitlines()
    ]
    return [int(re.search(r"<(\d+)>", json.loads(line)["observation"])[1]) for line in lines]


def edited(numbers, dice):
    kept = [number for number in numbers if dice.random() > 0.1]
    rows = [*kept, *dice.sample(kept, 2), *(dice.randrange(100, 10**9) for _ in range(dice.randrange(6)))]
    return dice.sample(rows, len(rows))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "stored"), [("dataset", True), ("gsm8k", True), ("gsm8k", False)])
def test_no_edit_between_resumes_makes_a_run_evaluate_what_it_trained_on(tmp_path, task, stored):
    dice, numbers, run = random.Random(task), list(range(40)), tmp_path / "run"
    write(numbers)
    train(task, 2)
    first = played(run, "eval-000002")
    if not stored:  # as the first release left it
        (run / "split.json").unlink()
    for steps in (4, 6, 8):
        write(numbers := edited(numbers, dice))
        train(task, steps)
        left = [number for number in first if number in numbers]
        assert played(run, f"eval-{steps:06}")[: len(left)] == left
    assert len(first) == 10 and len(set(played(run, "train-*"))) > 30
    assert not set(played(run, "train-*")) & set(played(run, "eval-*"))


ROWS = st.lists(st.integers(0, 30), min_size=1, max_size=40)


@given(st.lists(st.tuples(ROWS, st.sampled_from([0, 0.1, 0.5]), st.integers(0, 5), st.booleans()), max_size=5))
@pytest.mark.slow
def test_whatever_is_added_removed_or_reordered_nothing_leaks(tmp_path_factory, history):
    folder, records, ever_trained = tmp_path_factory.mktemp("run"), {}, set()
    for rows, holdout, own, resuming in history:
        task = Task(env=f"{__name__}:PreSplit", holdout=holdout, config={"own": min(own, len(rows) - 1)})
        splits = Splits({"a": task}, {"a": keys_of(map(str, rows))}, ["a"], Lineage(records, resuming))
        training, evaluation = ({rows[index] for index in side} for side in splits.sides["a"])
        ever_trained |= training
        assert not evaluation & ever_trained
        assert records or evaluation or not holdout or len(set(rows)) == 1
        write_splits(folder, splits.records)
        records = read_splits(folder)


class PreSplit(Numbered):
    @classmethod
    def evaluation_size(cls, config):
        return config["own"]


@pytest.mark.parametrize("keys", [np.arange(7473), keys_of(map(str, range(7473)))], ids=["numbers", "hashes"])
def test_a_new_run_holds_out_what_the_first_release_did(keys):
    training, evaluation = Splits({"a": Task(env="maze")}, {"a": keys}, ["a"], Lineage()).sides["a"]
    order = np.random.RandomState(0).permutation(7473)
    assert (evaluation.tolist(), training.tolist()) == (order[:748].tolist(), order[748:].tolist())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["gsm8k", "numbered"])
def test_a_run_of_the_first_release_goes_on_as_if_unbroken(tmp_path, task):
    write(range(40))
    train(task, 4, "run.dir=unbroken", "eval.episodes=4")
    train(task, 1, "eval.episodes=4")
    (tmp_path / "run/split.json").unlink()
    said = train(task, 4, "eval.episodes=4")
    assert played(tmp_path / "run", "*") == played(tmp_path / "unbroken", "*")
    assert "task a" not in said and "the run resumes with other settings:\n  run.steps: 1 -> 4\n" in said


@pytest.mark.slow
def test_rows_without_ids_may_be_appended_but_not_removed(tmp_path):
    write(range(40))
    train("numbered", 2)
    write(range(41))
    assert "Rows keep their side by number" in train("numbered", 4)
    assert played(tmp_path / "run", "eval-000004") == played(tmp_path / "run", "eval-000000")
    write(range(39))
    with pytest.raises(InputError, match="had 41 rows and has 39, and its environment has no row_ids"):
        train("numbered", 6)


def test_an_environment_that_gains_row_ids_keeps_its_split():
    tasks = {"a": Task(env="maze", holdout=0.25)}
    first = Splits(tasks, {"a": np.arange(40)}, ["a"], Lineage())
    lineage = Lineage(first.records, resuming=True)
    later = Splits(tasks, {"a": keys_of(map(str, range(41)))}, ["a"], lineage)
    assert later.sides["a"][1].tolist() == first.sides["a"][1].tolist()
    with pytest.raises(InputError, match="had 40 rows and has 39, and its environment had no row_ids"):
        Splits(tasks, {"a": keys_of(map(str, range(39)))}, ["a"], lineage)


@pytest.mark.slow
def test_training_rows_in_the_evaluation_file_are_left_out(tmp_path):
    write(range(20))
    write(range(17, 25), "test.jsonl")
    said = train("dataset", 1, "tasks.a.config.eval_path=test.jsonl")
    assert "3 of 8 evaluation rows are or were training rows" in said
    assert sorted(played(tmp_path / "run", "eval-000001")) == [20, 21, 22, 23, 24]


@pytest.mark.slow
def test_weights_bring_their_split_to_an_evaluation_and_to_a_new_run(tmp_path, tiny):
    real = f"model.path={tiny}", "engine={name: transformers, cache_gib: 0.05}", "rollout.max_tokens=2"
    write(range(20))
    train("dataset", 1, *real)
    write(reversed(range(21)))
    launch.evaluate(config_of("dataset", 1, *real), Console(io.StringIO()))
    train("dataset", 1, *real, "run={dir: next, init_from: run}")
    for folder in ("run/evals/1", "next"):
        assert set(played(tmp_path / folder, "eval-*")) == {*played(tmp_path / "run", "eval-*"), 20}
