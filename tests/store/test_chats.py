"""`rollmesh export --chat`, read back as TRL reads it."""

import asyncio
import json

import pytest
import transformers
from transformers.image_utils import load_image

from rollmesh.errors import InputError
from rollmesh.store.chats import write_chats
from rollmesh.store.files import read_lines
from tests.support.chats import COLOURS, TOOL
from tests.support.components import MARKUP, few_shot_run
from tests.support.exporting import export
from tests.support.rig import Rig, configure

ERRAND = "tasks.walk={env: tests.support.chats:Errand, holdout: 0.5, system_prompt: Be quick., reply_prefix: 'I '}"
GALLERY = "tasks.gallery.env=tests.support.chats:Gallery"


def dry_run(folder, *overrides):
    rig = Rig(configure(f"run.dir={folder}", ERRAND, "rollout.groups=10", "eval={every: 1, episodes: 10}", *overrides))
    asyncio.run(rig.train())
    return f"run.dir={folder}"


def table(path):
    from datasets import Dataset  # `load_dataset` would report its use to the hub

    return Dataset.from_json(str(path), cache_dir=str(path.parent / "cache"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dry_run(folder := tmp_path_factory.mktemp("run"))
    return folder


def successes(folder, pattern):
    records = [record for path in sorted(folder.glob(f"episodes/{pattern}-*")) for record in read_lines(path)]
    won = [record["observation"] for record in records if record["success"]]
    assert 0 < len(won) < len(records)
    return won


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "sides"), [([], "train"), (["--episodes=eval"], "eval"), (["--episodes=all"], "*")]
)
def test_only_successful_episodes_of_the_chosen_side_are_written(folder, tmp_path, options, sides):
    export(f"run.dir={folder}", f"--chat={tmp_path}/chat.jsonl", *options)
    written = [chat["messages"][1]["content"] for chat in read_lines(tmp_path / "chat.jsonl")]
    assert sorted(written) == sorted(successes(folder, sides))


def test_a_conversation_keeps_its_roles_prefixes_and_tools(folder, tmp_path):
    export(f"run.dir={folder}", f"--chat={tmp_path}/chat.jsonl", "--unique")
    chats, openings = table(tmp_path / "chat.jsonl"), successes(folder, "train")
    assert len(chats) == len(set(openings)) < len(openings)
    assert [(message["role"], message["content"]) for message in chats[0]["messages"]] == [
        ("system", "Be quick."),
        ("user", openings[0]),
        ("assistant", "I go"),
        ("tool", "Shelf é."),
        ("assistant", "I go"),
    ]
    assert json.loads(chats[0]["tools"]) == [TOOL] and "images" not in chats.column_names


@pytest.mark.slow
def test_trl_collates_images_beside_a_task_without_any(seeing, tmp_path):
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    export(dry_run(tmp_path / "run", GALLERY, "eval.every=0"), f"--chat={tmp_path}/chat.jsonl", "--unique")
    chats = table(tmp_path / "chat.jsonl")
    plain, pictured = (chats[list(chats["task"]).index(task)] for task in ("walk", "gallery"))
    assert plain["images"] == [] and [load_image(one).getpixel((0, 0)) for one in pictured["images"]] == COLOURS
    places = [[part.get("text") or part["type"] for part in message["content"]] for message in pictured["messages"]]
    assert places == [["Is ", "image", " red?"], ["go"], ["image", "And this?"], ["go"]]
    processor = transformers.AutoProcessor.from_pretrained(seeing)
    processor.tokenizer.pad_token = processor.tokenizer.eos_token
    batch = DataCollatorForVisionLanguageModeling(processor)([pictured, plain])
    assert batch["pixel_values"].numel() and (batch["input_ids"][0] == processor.image_token_id).any()


def test_an_evaluation_folder_gives_its_own_episodes(tmp_path):
    rig = Rig(configure(f"run.dir={tmp_path}/eval"))
    with rig.run.folder.claimed("eval", rig.config):
        asyncio.run(rig.run.evaluate(rig.collection, 0, 0))
    assert "wrote 2 " in export(f"run.dir={tmp_path}/eval", f"--chat={tmp_path}/chat.jsonl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--chat={tmp}/mine"], "already exists"),
        (["--chat={tmp}/new", "run.dir={tmp}/absent"], "holds no run"),
        (["--chat={tmp}/new", "--out={tmp}/mine"], "already exists"),
        (["--unique"], "go with --chat"),
        (["--chat="], "need a name"),
    ],
)
def test_a_refusal_writes_nothing(folder, tmp_path, arguments, message):
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(InputError, match=message):
        export(f"run.dir={folder}", *(text.format(tmp=tmp_path) for text in arguments))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine", "mine")]


def test_a_run_without_a_success_says_so(tmp_path):
    run = dry_run(tmp_path / "run", "tasks.walk.max_turns=1", "eval.every=0")
    with pytest.raises(InputError, match="no successful train episode"):
        export(run, f"--chat={tmp_path}/chat.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_earlier_messages_and_their_images_are_written_where_the_model_saw_them(tmp_path):
    write_chats(few_shot_run(tmp_path / "run").path, ["train"], tmp_path / "chat.jsonl")
    (chat,) = read_lines(tmp_path / "chat.jsonl")
    assert [(one["role"], *(part.get("text") for part in one["content"])) for one in chat["messages"]] == [
        ("system", "Be brief."),
        ("user", None, "Which colour?"),
        ("assistant", "Crimson."),
        ("user", "And this?"),
        ("assistant", "I call both."),
        ("tool", None, f"First result {MARKUP}"),
        ("tool", "Second result"),
        ("assistant", "Teal."),
    ]
    assert [load_image(image).getpixel((0, 0)) for image in chat["images"]] == [(255, 0, 0), (0, 128, 0)]
