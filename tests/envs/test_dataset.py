import io
import json
import os

import datasets
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from rollmesh import InputError
from rollmesh.envs.dataset import Dataset
from tests.support.dataset_hub import dataset_hub
from tests.support.datasets import ROWS, Played, exact
from tests.support.terminal import rollmesh

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+3?"}]
EXACT = "tests.support.datasets:exact"


def parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def saved(folder, data):
    data.save_to_disk(folder / "saved")
    return folder / "saved"


def png(colour):
    PIL.Image.new("RGB", (4, 3), colour).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


FORMS = {
    "a list": lambda folder: ROWS,
    "a Dataset": lambda folder: datasets.Dataset.from_list(ROWS[::-1]).select([1, 0]).with_format("numpy"),
    "a saved Dataset": lambda folder: saved(folder, datasets.Dataset.from_list(ROWS)),
    "a saved DatasetDict": lambda folder: saved(folder, datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))),
    "Parquet": lambda folder: parquet(folder / "rows [1].parquet", ROWS),
    "two files": lambda folder: [
        parquet(folder / "a.parquet", ROWS[:1]),
        written(folder / "b.json", json.dumps(ROWS[1])),
    ],
    "JSON Lines": lambda folder: written(folder / "a.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS)), "utf-8-sig"),
    "JSON": lambda folder: written(folder / "a.json", json.dumps(ROWS, indent=1), "utf-16"),
    "CSV": lambda folder: written(folder / "a.csv", "Prompt; answer \r\n2+3?;5\r\n3+4? ; 7 \r\n;\r\n", "utf-8-sig"),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_same_rows_in_any_form_give_the_same_episodes(form, tmp_path):
    rows = []
    played = Played(
        ["7", "8"], dataset=FORMS[form](tmp_path), item=1, rewards=[exact, lambda row: rows.append(row) or 0]
    )
    assert (played.rewards, played.contexts[0]) == ([1, 0], "user: 3+4?<|end|>assistant: ")
    assert rows == [ROWS[1]] * 2 and played.schedule.sizes == {"dataset": 2}


def test_values_keep_their_types_and_a_missing_one_is_none(tmp_path):
    rows = [{"prompt": "a", "n": 7}, {"prompt": "b", "n": 0.5, "code": "007"}, {"prompt": "c", "n": [1, {"x": None}]}]
    seen = []
    for item in range(3):
        Played(["x"], dataset=rows, item=item, rewards=lambda n, code: seen.append((n, code)) or 0)
    assert repr(seen) == "[(7, None), (0.5, '007'), ([1, {'x': None}], None)]"


def test_verls_layout_and_reward_file_work_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"data_source": "sums", "prompt": CHAT, "reward_model": {"ground_truth": "5"}, "extra_info": {"index": 4}}
    parquet(tmp_path / "train.parquet", [row, row])
    (tmp_path / "reward.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0, **kwargs):\n"
        "    right = solution_str == ground_truth\n"
        "    return {'score': right - 0.5 + bonus, 'acc': right, 'pred': f'{data_source} {extra_info}'}\n"
    )
    line = ["data.train_files=train.parquet", "custom_reward_function.path=reward.py"]
    played = Played(["5", "6"], *line, "custom_reward_function.reward_kwargs.bonus=0.25", dataset=None)
    right, wrong = played.episodes
    assert played.contexts[0] == "system: Be brief.<|end|>user: 2+3?<|end|>assistant: "
    assert (played.rewards, right.success, wrong.success) == ([0.75, -0.25], True, False)
    assert (right.components, right.final.info) == ({"compute_score": 0.75, "acc": 1}, {"pred": "sums {'index': 4}"})


def test_a_chat_in_json_lines_is_a_row_and_its_last_message_may_start_the_reply(tmp_path):
    shots = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "2"}]
    row = {"prompt": [CHAT[0], *shots, CHAT[1], {"role": "assistant", "content": "It is"}], "answer": "is 5"}
    file = written(tmp_path / "a.jsonl", json.dumps(row))
    played = Played([" 5"], "tasks.dataset.system_prompt=Add.", dataset=file, rewards=exact)
    assert played.contexts == [
        "system: Add.<|end|>user: 1+1?<|end|>assistant: 2<|end|>user: 2+3?<|end|>assistant: It is"
    ]
    assert played.rewards == [1]


def picture_rows(layout, folder):
    (folder / "red.png").write_bytes(png("red"))
    image = PIL.Image.open(folder / "red.png")
    parts = [{"type": "text", "text": "See "}, {"type": "image"}, {"type": "text", "text": " now"}]
    marked = [{"role": "user", "content": "See <image> now"}]
    match layout:
        case "TRL":
            return datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": parts}], "image": image}])
        case "verl":
            return parquet(folder / "a.parquet", [{"prompt": marked, "images": [{"bytes": png("red"), "path": None}]}])
        case "a path beside the file":
            return written(folder / "a.csv", "prompt,image\nSee <image> now,red.png")
    return [{"prompt": [{"role": "user", "content": [parts[0], {"type": "image", "image": image}, parts[2]]}]}]


@pytest.mark.parametrize("layout", ["TRL", "verl", "a path beside the file", "in the message"])
def test_an_image_reaches_the_model_at_its_place(layout, tmp_path):
    played = Played(["red"], dataset=picture_rows(layout, tmp_path), rewards=lambda completion: 1)
    assert played.contexts == ["user: See <|image|> now<|end|>assistant: "]
    (image,) = played.episodes[0].calls[0].images
    assert PIL.Image.open(io.BytesIO(image.png)).getpixel((0, 0)) == (255, 0, 0)


def test_with_an_evaluation_file_all_other_rows_are_trained_on_and_none_of_its_own(tmp_path):
    rows = [{"prompt": f"{number}?", "answer": "x"} for number in range(13)]
    schedule = Played(["x"], dataset=rows[:10], eval_dataset=rows[10:], rewards=exact).schedule
    assert sorted(schedule.training_rows("dataset")) == list(range(10))
    assert sorted(schedule.evaluation_rows("dataset")) == [10, 11, 12]

    schedule = Played(["x"], dataset=rows[:10], eval_dataset=rows[:10], rewards=exact).schedule
    trained, held_out = schedule.training_rows("dataset"), schedule.evaluation_rows("dataset")
    assert len(held_out) == 1 and sorted([*trained, *held_out]) == list(range(10))


@pytest.mark.slow
def test_a_hub_name_gives_its_splits(tmp_path):
    files = {
        f"data/{split}-0.parquet": parquet(tmp_path / split, [row]).read_bytes()
        for split, row in zip(["train", "test"], ROWS, strict=True)
    }
    task = "tasks.sums={env: dataset, config: {path: lab/sums, eval_split: test, rewards: 'reward.py:right'}}"
    (tmp_path / "reward.py").write_text("def right(completion, answer): return completion == answer")
    with dataset_hub({"lab/sums": files | {".gitattributes": b""}}) as (address, _):
        hub = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
        status, out, _ = rollmesh(tmp_path, "play", task, "--seed=1", stdin=b"7\n", **hub)
    assert status == 0 and "3+4?" in out and "Success, reward 1, right 1" in out


def test_an_edited_file_is_read_by_the_next_run_and_not_by_this_one(tmp_path):
    file = written(tmp_path / "a.csv", "prompt,answer\na,1\nb,2")
    config = {"path": str(file), "eval_path": str(written(tmp_path / "b.csv", "prompt,answer\nc,3")), "rewards": EXACT}
    assert Dataset.size(config) == 3
    written(tmp_path / "b.csv", "prompt,answer\nc,3\nd,4")
    os.utime(tmp_path / "b.csv", (0, 0))
    assert Dataset.evaluation_size(config) == 1
    assert (Dataset.size(config), Dataset.evaluation_size(config)) == (4, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda folder: parquet(folder / "a.parquet", [{"prompts": "a"}]), "no column 'prompt'; did you mean prompts"),
        (lambda folder: written(folder / "a.csv", "question,answer\na,1"), "no 'prompt' among 'question', 'answer'"),
        (lambda folder: written(folder / "a.csv", "prompt,answer\na,1\n,2"), "line 3: 'prompt' is empty"),
        (lambda folder: parquet(folder / "a.parquet", [ROWS[0], {"prompt": None}]), "'prompt' is empty in 1 row"),
        (lambda folder: written(folder / "a.csv", "prompt,answer\n"), "there are no rows"),
        (lambda folder: written(folder / "a.parquet", "PAR1 cut short"), "cannot read its rows"),
        (lambda folder: written(folder / "a.parquet", "version https://git-lfs.github.com"), "Git LFS pointer"),
        (lambda folder: written(folder / "a.csv", "prompt,answer\né,1", "cp1252"), "line 2: this is not UTF-8"),
        (lambda folder: folder / "absent.parquet", "path: there is no file"),
        (lambda folder: [{"prompt": "a", "solution": "1"}], "exact: nothing fills its parameter 'answer'.* solution"),
        (lambda folder: [{"prompt": [{"role": "human", "content": "a"}]}], "row 1: a message's role should be one of"),
        (lambda folder: [{"prompt": "<image><image>", "images": ["a.png"]}], "places for 2 image.*there are 1"),
        (lambda folder: [{"prompt": "a", "answer": {1}}], r"dataset\[0\]: .* no set"),
        (lambda folder: [ROWS[0], "b"], r"dataset\[1\] should be a mapping"),
        (lambda folder: [{"prompt": "<video>", "videos": ["a.mp4"]}], "this one has videos"),
        (lambda folder: written(folder / "a.csv", f'prompt\n"{CHAT}"'), "row 1: 'prompt' is text that spells a list"),
        (lambda folder: [ROWS[0] | {"image": b"no picture"}], "row 1: .*image .* cannot be read"),
        (
            lambda folder: [parquet(folder / "a.parquet", ROWS), written(folder / "b.csv", "prompt,solution\na,1")],
            r"nothing fills its parameter 'answer'.*b\.csv",
        ),
        (lambda folder: [], "dataset has no rows"),
        (lambda folder: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "one of its splits: train"),
    ],
)
def test_bad_data_is_refused_before_anything_starts(data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Played(["x"], dataset=data(tmp_path), rewards=exact)


@pytest.mark.parametrize("reward_model", ['{"ground_truth": "5"}', {"style": "rule"}])
def test_a_ground_truth_that_is_not_there_is_refused_and_not_given_as_none(reward_model):
    with pytest.raises(InputError, match="nothing fills its parameter 'ground_truth'"):
        Played(["x"], dataset=[{"prompt": "a", "reward_model": reward_model}], rewards=lambda ground_truth: 0)
