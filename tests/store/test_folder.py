"""The run folder holds one run, and nothing of the user's is overwritten."""

import json
import os

import pytest

from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.store.folder import RunFolder
from tests.support.rig import Rig, configure, contents


@pytest.fixture
def train(tmp_path):
    return lambda *overrides: Rig(configure(f"run.dir={tmp_path}", *overrides)).train()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("thesis.tex", "mine", r"not empty \(it holds thesis.tex\)"),
        ("config.yaml", "mine: 1", "is no rollmesh run"),
        ("run.json", '{"format": 1, "kind": "marathon"}', "is no rollmesh run"),
        ("run.json", "[", "is no rollmesh run"),
        ("run.json", '{"format": 1, "kind": "eval"}', "holds an evaluation"),
        ("run.json", '{"format": 2, "kind": "train"}', "format 2, from a newer rollmesh"),
    ],
)
async def test_a_foreign_folder_is_refused_and_untouched(tmp_path, train, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        await train()
    assert contents(tmp_path) == {name: text.encode()}


@pytest.mark.parametrize(
    ("change", "message"), [("run.seed=1", "its seed is 0, not 1"), ("tasks.more.env=maze", "its list of tasks is")]
)
async def test_another_run_is_refused_and_untouched(tmp_path, train, change, message):
    await train()
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        await train(change)
    assert contents(tmp_path) == before


def test_the_model_binds_a_folder_from_the_first_result_on(tmp_path):
    folder, other = RunFolder(tmp_path), load_config(overrides=["model.path=b"])
    with folder.claimed("train", load_config(overrides=["model.path=a"])):
        folder.check("train", other)
        folder.record(1, {})
    with pytest.raises(InputError, match="its model is a, not b"):
        folder.check("train", other)


async def test_a_second_command_is_refused_while_the_first_runs(tmp_path, train):
    with RunFolder(tmp_path).claimed("train", configure()):
        before = contents(tmp_path)
        with pytest.raises(InputError, match="another command is running"):
            await train()
        assert contents(tmp_path) == before
    assert len(await train()) == 1


async def test_resuming_may_change_the_batch_and_keeps_the_earlier_config(tmp_path, train):
    await train()
    earlier = (tmp_path / "config.yaml").read_text()
    rows = await train("run.steps=2", "rollout.n=3")
    assert [row["rollout/episodes"] for row in rows] == [2, 3]
    assert (tmp_path / "config.earlier-1.yaml").read_text() == earlier


@pytest.mark.parametrize("tail", ['{"step": 2, "train/rew', '{"step": 2}', '{"step": 2}\n{"step": 3}\n', "\0\0\0"])
async def test_rows_after_the_checkpoint_are_done_again_even_if_torn(tmp_path, train, tail):
    await train()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(tail)
    for name in ("train-000003.jsonl", "notes.txt"):
        (tmp_path / "episodes" / name).touch()
    rows = await train("run.steps=2")
    assert [(row["step"], row["train/reward_mean"]) for row in rows] == [(1, 2.5), (2, 2.5)]
    assert sorted(os.listdir(tmp_path / "episodes")) == ["notes.txt", "train-000001.jsonl", "train-000002.jsonl"]


@pytest.mark.parametrize("line", ["{oops", "3"])
async def test_a_damaged_earlier_row_is_named(tmp_path, train, line):
    await train()
    (tmp_path / "metrics.jsonl").write_text(f'{line}\n{{"step": 1}}\n')
    with pytest.raises(InputError, match=r"metrics\.jsonl: line 1 is damaged"):
        await train("run.steps=2")


def test_metrics_are_strict_json(tmp_path):
    RunFolder(tmp_path).record(1, {"train/grad_norm": float("nan")})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "train/grad_norm": null}\n'


def test_a_second_evaluation_keeps_the_first(tmp_path):
    folder = RunFolder(tmp_path)
    for number in (1, 2):
        with folder.claimed("eval", configure()):
            folder.write_summary({"number": number})
    assert json.loads((tmp_path / "earlier/1/summary.json").read_text()) == {"format": 1, "number": 1}


async def test_text_stays_text_through_a_run_and_its_stored_config(tmp_path, train):
    text = "${oc.env:HOME} ${"
    await train(f"tasks.walk.system_prompt={text}", f"engine.replies=['{text}']")
    record = json.loads((tmp_path / "episodes/train-000001.jsonl").read_text().splitlines()[0])
    stored = load_config([str(tmp_path / "config.yaml")])
    assert (record["format"], record["system_prompt"], record["turns"][0]["reply"]) == (1, text, text)
    assert (stored.tasks["walk"].system_prompt, stored.engine.replies) == (text, [text])


def test_an_edited_function_leaves_it_the_same_run_and_a_renamed_one_does_not(tmp_path):
    def config(env, estimator):
        base = load_config()
        tasks = {name: task.model_copy(update={"env": env}) for name, task in base.tasks.items()}
        return base.model_copy(
            update={"tasks": tasks, "algorithm": base.algorithm.model_copy(update={"name": estimator})}
        )

    folder = RunFolder(tmp_path)
    with folder.claimed("train", config("<python>:Quiz@00000000", "<python>:ranks@00000000")):
        folder.record(1, {})
    folder.check("train", config("<python>:Quiz@1111aaaa", "<python>:ranks@2222bbbb"))
    with pytest.raises(InputError, match="its algorithm is <python>:ranks, not <python>:other"):
        folder.check("train", config("<python>:Quiz@00000000", "<python>:other@00000000"))
