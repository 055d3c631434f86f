"""Where demonstrations come from, which are left out, and when they are trained on."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from rollmesh import evaluate
from rollmesh.config import dump_config, load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.errors import InputError, Interrupted
from rollmesh.rollout.render import Renderer
from rollmesh.store.chats import write_chats
from rollmesh.types import FIRST_EVAL_SEED
from rollmesh.utils.console import Console
from tests.driver.test_recovery import Learner, killed
from tests.support.imitation import chat, write_demos
from tests.support.rig import Rig, configure
from tests.support.terminal import rollmesh

pytestmark = pytest.mark.slow


@pytest.fixture
def demos(tmp_path):
    return f"data.demos={write_demos(tmp_path / 'demos.jsonl', *(chat('Say.', letter) for letter in 'abcde'))}"


def replies(*settings):
    """Those of all demonstrations that are kept, and what the console said."""
    out = io.StringIO()
    found = run_preflight(configure("imitation.batch=99", *settings), True, Console(out))
    decode = Renderer(found.model).decode
    texts = [decode(call.sampled[:-1], ()) for calls in found.schedule.demonstrations(1) for call in calls]
    return sorted(texts), out.getvalue()


async def test_a_warm_start_plays_nothing_and_then_the_demonstrations_fade(tmp_path, demos):
    settings = f"run={{dir: {tmp_path}/run, steps: 6}}", "eval.every=1"
    rig = Rig(configure(*settings, demos, "imitation={batch: 2, warmup_steps: 2, weight: 0.5, fade_steps: 2}"))
    rows = await rig.train(learner := Learner())
    weights = [{sample.imitation for sample in samples} for samples in learner.batches.values()]
    assert weights == [{1}, {1}, {0, 0.5}, {0, 0.25}, {0}, {0}]
    assert [row["rollout/episodes"] for row in rows[1:]] == [0, 0, 2, 2, 2, 2]
    assert learner.published == list(range(7))
    plain = Rig(configure(*settings)).run.schedule
    assert rig.run.schedule.training(3) == plain.training(1)


async def test_sft_goes_through_each_epoch_whole_and_resumes_where_it_was(tmp_path, demos):
    def rig(learner, name):
        run = f"run={{dir: {tmp_path}/{name}, epochs: 2, steps: null, save_every: 2}}"
        made = Rig(configure(run, demos, "algorithm.name=sft", "imitation.batch=2"))
        made.learner = learner
        return made

    unbroken = rig(Learner(), "unbroken")
    await unbroken.train(unbroken.learner)
    seen = [sample.sampled for samples in unbroken.learner.batches.values() for sample in samples]
    assert (len(seen), len(set(seen[:5])), len(set(seen[5:]))) == (10, 5, 5)
    assert (unbroken.seen("reset"), unbroken.learner.published) == ([], [0])
    await killed(rig(Learner([4]), "broken"))
    again = rig(Learner(), "broken")
    assert [row["step"] for row in await again.train(again.learner)] == [1, 2, 3, 4, 5]
    assert again.learner.batches == {step: unbroken.learner.batches[step] for step in (3, 4, 5)}


async def test_sft_stops_when_it_is_asked_to_and_saves(tmp_path, demos):
    class Stopping(Learner):
        async def update(self, *arguments):
            rig.run.stopper.ask()
            return await super().update(*arguments)

    rig = Rig(configure(f"run={{dir: {tmp_path}/run, steps: 9}}", demos, "algorithm.name=sft"))
    with pytest.raises(Interrupted):
        await rig.train(Stopping())
    assert rig.run.folder.checkpoints.steps() == [1]


def test_an_evaluation_gives_demonstrations_only_on_training_items_and_with_the_environments_prefix(tmp_path):
    task = {"env": "tests.support.imitation:Polite"}
    for rows in ("train", "held_out"):
        settings = (
            "engine={name: scripted, replies: [' yes']}",
            f"eval={{rows: {rows}, episodes: 2}}",
            "run.viewer=false",
        )
        evaluate([{"tasks": {"own": task}}, *settings, "cluster.local=true", f"run.dir={tmp_path / rows}"])
    assert replies(f"data.demos={tmp_path}/train", "algorithm.name=sft")[0] == [" yes", " yes"]
    with pytest.raises(InputError, match=r"played held-out items; evaluate again with eval\.rows=train"):
        replies(f"data.demos={tmp_path}/held_out", "algorithm.name=sft")


def test_sft_without_a_task_of_the_users_evaluates_nothing_and_its_config_reads_back(tmp_path, demos):
    config = load_config([], [demos, "algorithm.name=sft"])
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert config.eval.every == 0 and load_config([str(tmp_path / "config.yaml")]) == config
    assert load_config([], [demos, "algorithm.name=sft", "tasks.own.env=maze"]).eval.every == 10


async def test_a_runs_folder_and_its_export_give_its_training_successes(tmp_path):
    rig = Rig(configure(f"run.dir={tmp_path}/run", "eval.every=1", "engine.replies=[go, on]"))
    await rig.train()
    write_chats(tmp_path / "run", ["train", "eval"], tmp_path / "all.jsonl")
    assert replies(f"data.demos={tmp_path}/run")[0] == ["go", "go", "on", "on"]
    kept, said = replies(f"data.demos={tmp_path}/all.jsonl")
    assert kept == ["go", "go", "on", "on"] and "4 are of held-out items" in said


def test_held_out_items_and_failures_are_left_out(tmp_path):
    sized = "tasks.walk.config.size=10"
    schedule = run_preflight(configure(sized), True).schedule
    (held,), trained = schedule.evaluation_rows("walk"), schedule.training_rows("walk")[0]
    rows = [chat("?", "kept", task="walk", item=trained), chat("?", "held", task="walk", item=held)]
    rows += [chat("?", "renamed", task="other", item=held), chat("?", "failed", success=False), chat("?", "unknown")]
    assert replies(sized, f"data.demos={write_demos(tmp_path / 'a.jsonl', *rows)}")[0] == ["kept", "unknown"]
    with pytest.raises(InputError, match=r"no demonstration is left, since 1 are of held-out .*eval\.rows=train"):
        file = write_demos(tmp_path / "b.jsonl", chat("?", "a", task="other", item=FIRST_EVAL_SEED))
        replies(f"data.demos={file}", "algorithm.name=sft")


def test_a_held_out_prompt_is_known_wherever_its_demonstration_comes_from(tmp_path):
    train = write_demos(tmp_path / "train.jsonl", {"prompt": "One?", "answer": "1"}, {"prompt": "Two?", "answer": "2"})
    test = write_demos(
        tmp_path / "test.jsonl", {"prompt": chat("What is  one and two together?")["messages"], "answer": "3"}
    )
    config = {"path": str(train), "eval_path": str(test), "rewards": "tests.support.datasets:exact"}
    rows = chat("One?", "1", task="walk", item=2), chat("What is one and two together?\r\n", "3"), chat("Four?", "4")
    rows += (chat("Question: What is one and two together? Think first.", "3"),)
    task = f"tasks.walk={json.dumps({'env': 'dataset', 'config': config})}"
    assert replies(task, f"data.demos={write_demos(tmp_path / 'demos.jsonl', *rows)}")[0] == ["1", "4"]


def test_the_same_rows_give_the_same_however_they_were_saved(tmp_path):
    rows = [chat("Où?", "Là", "Sûr?", "Oui"), chat("Two?", "No")]
    rows[0]["messages"][1]["weight"] = 0
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "b.json").write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-16")
    (tmp_path / "c.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig")
    write_demos(tmp_path / "d.jsonl", *({"messages": json.dumps(row["messages"])} for row in rows))
    for name in ("a.parquet", "b.json", "c.jsonl", "d.jsonl"):
        assert replies(f"data.demos={tmp_path / name}")[0] == ["No", "Oui"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Alone."), "row 2: it has no assistant's message"),
        ({"messages": [{"role": "assistant", "content": "Hi."}]}, "row 2: it starts with a reply"),
        ({"messages": [{"from": "human", "value": "Hi."}]}, "row 2: a message should be a mapping with role"),
        ({"messages": "Hello"}, "row 2: 'messages' should be a list"),
        (chat("Look.", "A.", images=["missing.png"]), "row 2: an observation's image"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"data\.demos: .*demos\.jsonl: {message}"):
        replies(f"data.demos={write_demos(tmp_path / 'demos.jsonl', chat('Fine?', 'Yes.'), row)}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.name=sft", "needs data.demos"),
        ("imitation.warmup_steps=1", "needs data.demos"),
        ("data.demos=a imitation.weight=0", "never be trained on"),
        ("data.demos=a imitation.warmup_steps=12", "takes all 12 run.steps"),
        ("data.demos=a algorithm.name=sft kl.coef=0.1", "kl.coef is for a run that plays"),
        ("data.demos=a imitation.warmup_lr=1e-4", "needs imitation.warmup_steps"),
        ("algorithm.name=distill", "needs teacher.path"),
        ("teacher.coef=2", "needs teacher.path"),
        ("replay.weight=2", "needs replay.successes"),
        ("replay.updates=2 algorithm.name=ppo", "cannot go with ppo"),
    ],
)
def test_a_key_that_could_not_take_effect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_config([], settings.split())


def test_a_person_records_a_demonstration_and_a_failure_is_kept_but_not_imitated(tmp_path):
    task = "tasks.maze.config.length=1"
    for reply in ("north", "south"):
        status, out, _ = rollmesh(tmp_path, "play", task, "--record", "mine.jsonl", stdin=f"I go {reply}\n".encode())
        assert status == 0 and ("marked as a failure" in out) == (reply == "south")
    assert len((tmp_path / "mine.jsonl").read_text().splitlines()) == 2
    config = load_config([], [task, "engine={name: scripted, replies: [a]}", f"data.demos={tmp_path}/mine.jsonl"])
    found = run_preflight(config, True)
    ((call,),), decode = found.schedule.demonstrations(1), Renderer(found.model).decode
    assert decode(call.context, ()).startswith("system: Escape the maze.")
    assert decode(call.context, ()).endswith("I go") and decode(call.sampled, ()) == " north<|end|>"
    (tmp_path / "notes.txt").write_text("mine")
    assert (
        rollmesh(tmp_path, "play", "--record", "notes.txt")[0] == 2 and (tmp_path / "notes.txt").read_text() == "mine"
    )
