import asyncio
import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rollmesh.config import Task
from rollmesh.data import sources
from rollmesh.errors import InputError
from rollmesh.harness.registry import size_of
from tests.support.data_tasks import episodes, play, questions, write_lines
from tests.support.dataset_hub import dataset_hub

CARD = b"""---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files: other/all.csv
---
# Sums
"""


def parquet(*texts):
    pyarrow.parquet.write_table(
        pyarrow.table({"question": texts, "answer": ["#### 1"] * len(texts)}), data := io.BytesIO()
    )
    return data.getvalue()


def elsewhere(*arguments, **variables):
    command = [sys.executable, "-m", "tests.support.data_tasks", *arguments]
    root, variables = Path(__file__).parents[2], os.environ | variables
    return json.loads(subprocess.run(command, cwd=root, env=variables, stdout=subprocess.PIPE, timeout=200).stdout)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes files whose one question is their own name."""
    monkeypatch.chdir(tmp_path)
    return lambda *names: [write_lines(Path(name), [{"question": name, "answer": 1}]) for name in names]


@pytest.mark.parametrize(
    ("names", "config", "expected"),
    [
        (["d/train.jsonl", "d/test.jsonl", "d/dataset_info.json"], {}, ["d/train.jsonl"]),
        (["d/data/train-1.json", "d/data/train-0.json"], {}, ["d/data/train-0.json", "d/data/train-1.json"]),
        (["d/train/a.jsonl", "d/dev/a.jsonl"], {"split": "validation"}, ["d/dev/a.jsonl"]),
        (["d/main/train.jsonl", "d/hard/train.jsonl"], {"subset": "hard"}, ["d/hard/train.jsonl"]),
        # `datasets` chooses other files for these four, which would change the rows of a resumed run.
        (["d/main/train.jsonl", "d/hard/train.jsonl"], {}, ["d/main/train.jsonl"]),
        (["d/train/train.jsonl", "d/train/test.jsonl"], {}, ["d/train/train.jsonl"]),
        (["d/Train.jsonl", "d/Test.jsonl"], {}, ["d/Train.jsonl"]),
        (["d/a.jsonl", "d/eval.jsonl"], {}, ["d/a.jsonl", "d/eval.jsonl"]),
        (["d/rows.jsonl", "d/.ipynb_checkpoints/rows.jsonl"], {}, ["d/rows.jsonl"]),
        (["d/a.jsonl", "d/b.jsonl", "d/c.json"], {"dataset_path": "d/*.jsonl"}, ["d/a.jsonl", "d/b.jsonl"]),
        (
            ["d/train-old.parquet", "d/train-new.jsonl"],
            {},
            "d mixes .parquet files with train-new.jsonl; name the files by a pattern",
        ),
        (
            ["d/train.1.parquet", "d/train.2.jsonl"],
            {},
            "d mixes .parquet files with train.2.jsonl; name the files by a pattern",
        ),
        (["d/train.jsonl"], {"split": "trian"}, "d has no split 'trian'; did you mean train?"),
        (["d/test.jsonl"], {}, "d has no split 'train'; known: test"),
        (["d/a/train.json", "d/b/train.json"], {}, "d has several subsets; set subset to one of a, b"),
        (["d/notes.md"], {}, "dataset_path: d holds no Parquet, JSON or CSV file"),
    ],
)
def test_a_folder_has_splits_and_subsets(files, names, config, expected):
    files(*names)
    assert questions({"dataset_path": "d", **config}) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dataset_path": "data/sums.jsonl"}, r"task t: dataset_path: there is no file /.*/data/sums\.jsonl"),
        ({"dataset_path": "./sums"}, "there is no file"),
        ({"dataset_path": "empty.json"}, r"empty\.json: there are no rows"),
        ({"dataset_pth": "x"}, "did you mean dataset_path"),
        ({"encoding": "ansi-ish"}, "there is no encoding"),
    ],
)
def test_bad_data_is_refused_when_the_size_is_asked(files, config, message):
    Path("empty.json").write_text("[]")
    with pytest.raises(InputError, match=message):
        size_of("t", Task(env="gsm8k", config=config))


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("[x/b.jsonl, a.jsonl]", ["d/x/b.jsonl", "d/a.jsonl"]),
        ("'*.jsonl'", ["d/a.jsonl"]),
        ("'*/*.jsonl'", ["d/x/b.jsonl"]),
        ("'**/*.jsonl'", ["d/a.jsonl", "d/x/b.jsonl"]),
    ],
)
def test_a_card_gives_the_files_by_patterns_as_datasets_reads_them(files, listed, expected):
    files("d/a.jsonl", "d/x/b.jsonl")
    Path("d/README.md").write_text(f"---\nconfigs:\n- config_name: a\n  data_files: {listed}\n---\n")
    assert questions({"dataset_path": "d"}) == expected


async def test_a_file_is_read_once_and_off_the_event_loop(files, monkeypatch):
    threads, read_rows = [], sources.read_rows
    monkeypatch.setattr(sources, "read_rows", lambda *a: threads.append(threading.get_ident()) or read_rows(*a))
    files("a.jsonl")
    await asyncio.gather(*(play("gsm8k", 0, ["1"], dataset_path="a.jsonl") for _ in range(8)))
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


@pytest.mark.slow
def test_the_hub_gives_one_split_and_is_then_not_asked_again(tmp_path):
    repos = {
        "ada/sums": {
            "README.md": CARD,
            "main/train-00000-of-00002.parquet": parquet("a", "b"),
            "main/train-00001-of-00002.parquet": parquet("c"),
            "main/test-00000-of-00001.parquet": parquet("d"),
            "other/all.csv": b"Question;Answer\ne;1\n",
            "unused/train.parquet": parquet("never"),
        },
        "ada/bare": {"train.jsonl": b'{"question": "f", "answer": 1}'},
    }
    sums = {"dataset_path": "ada/sums"}
    good = [sums, sums | {"split": "test"}, sums | {"subset": "socratic"}, {"dataset_path": "ada/bare"}]
    bad = [sums | {"split": "dev"}, {"dataset_path": "ada/none"}]
    with dataset_hub(repos) as (url, asked):
        hub = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        hub |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "no_proxy": "*"}
        *rows, no_split, no_repo = elsewhere(json.dumps(good + bad), **hub)
        assert rows == [["a", "b", "c"], ["d"], ["e"], ["f"]]
        assert no_split == "ada/sums has no split 'dev'; known: test, train"
        assert no_repo.startswith("dataset_path: ada/none is no file, and the hub did not give it")
        assert not any("unused" in path for path in asked)
        asked.clear()
        assert elsewhere(json.dumps(good), **hub) == rows
        assert not asked


@pytest.mark.slow
async def test_a_seed_gives_the_same_episode_in_another_process():
    here = await episodes()
    assert len(set(here)) == len(here)
    assert elsewhere(PYTHONHASHSEED="2" if os.environ.get("PYTHONHASHSEED") == "1" else "1") == here
