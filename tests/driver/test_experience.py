"""Replay, selection and reuse: what they choose, and that a kill changes none of it."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from rollmesh import Observation, Outcome
from rollmesh.algorithms.replay import choose_successes
from rollmesh.algorithms.selection import choose_items
from rollmesh.config import load_config
from rollmesh.store.files import read_lines
from rollmesh.store.past import PastBatches
from rollmesh.types import Episode, Group, GroupRecord, GroupSpec, ResetResult, Stop
from tests.driver.test_recovery import Killed
from tests.support.imitation import chat, write_demos
from tests.support.learning import tensors
from tests.support.local import LocalMesh, tiny_run
from tests.support.models import make_model
from tests.support.vision import make_vision_model

EVERYTHING = "replay={successes: 1, updates: 2, batches: 2}", "selection.candidates=2"


def group(item, *successes, task="a"):
    finals = (Outcome(Observation(""), success=success) for success in successes)
    episodes = tuple(Episode(ResetResult(Observation("")), (), (), Stop.DONE, final) for final in finals)
    return Group(GroupSpec(task, item, 0, len(episodes), 1, 1.0), episodes)


def test_a_failed_group_gets_its_items_successes_or_else_its_tasks():
    past = [GroupRecord(step, "a", 7, 2, (0,)) for step in range(1, 11)] + [GroupRecord(11, "a", 8, 2, (1,))]
    assert sorted(choose_successes([group(7, False)], past, 99, 0)) == [(step, 0) for step in range(3, 11)]
    assert choose_successes([group(8, False), group(8, False)], past, 1, 0) == [(11, 1)]
    assert len(choose_successes([group(9, False)], past, 99, 0)) == 11
    assert choose_successes([group(7, False, True), group(7), group(7, False, task="b")], past, 1, 0) == []


def test_selection_prefers_items_that_sometimes_pass_also_where_successes_are_rare():
    def counts(past, candidates):
        return Counter(choose_items(candidates, past, 1, 0.5, seed)[0] for seed in range(300))

    def record(item, passed):
        return GroupRecord(1, "a", item, 8, tuple(range(passed)))

    assert counts([record(0, 0), record(1, 4), record(2, 8)], [0, 1, 2])[1] > 270
    assert counts([*(record(item, 0) for item in range(10, 30)), record(1, 1)], [1, 2, 3])[1] > 210
    assert counts([record(0, 4), *[record(0, 8)] * 3, *[record(1, 8)] * 3, record(1, 4)], [0, 1])[1] > 240
    assert choose_items([4, 4], [], 3, 0.5, 0) == [4, 4, 4]


def mesh_for(model, folder, *settings):
    task = "tasks.parity.env=tests.support.imitation:Lottery", "tasks.parity.holdout=0.25", "rollout.groups=3"
    run = "run={steps: 7, save_every: 3, keep_best: false}", "engine.deterministic=true", "eval.every=3"
    return LocalMesh(load_config([], [*tiny_run(model, folder), *task, *run, *settings]))


@pytest.mark.slow
async def test_a_killed_run_ends_with_the_unbroken_runs_weights_and_trains_on_nothing_held_out(tiny, tmp_path):
    demos = write_demos(tmp_path / "demos.jsonl", chat("Say.", "north"))
    teacher = make_model(tmp_path / "teacher", seed=1)
    settings = *EVERYTHING, f"data.demos={demos}", "imitation.warmup_steps=1", f"teacher={{path: {teacher}, coef: 0.1}}"
    unbroken = mesh_for(tiny, tmp_path / "unbroken", *settings)
    rows = await unbroken.train()
    assert [row["train/reused_batches"] for row in rows[2:]] == [2] * 6

    for updates in (6, 9, 8, 99):  # within a step's further updates, and in one that is being redone
        mesh = mesh_for(tiny, tmp_path / "broken", *settings)
        update = mesh.learner.update

        async def dying(*arguments, mesh=mesh, update=update, updates=updates):
            if len(mesh.learner.batches) == updates:
                raise Killed
            return await update(*arguments)

        mesh.learner.update = dying
        with suppress(Killed):
            await mesh.train()
            assert updates == 99
    for part in ("model", "optimizer"):
        found, expected = (tensors(one.learner.worker.state(part)) for one in (mesh, unbroken))
        assert all(found[name].equal(expected[name]) for name in expected)

    samples = [sample for batch in unbroken.learner.batches for sample in batch]
    texts = [(sample.imitation, unbroken.renderer.decode(sample.context, ())) for sample in samples]
    assert any(weight and "Ticket" in text for weight, text in texts)
    for item in unbroken.run.schedule.evaluation_rows("parity"):
        assert not any(f"Ticket {item}." in text for _, text in texts)
    schedule, experience = unbroken.run.schedule, unbroken.run.experience
    assert any(experience.specs(step) != schedule.training(step) for step in range(2, 8))


@pytest.mark.slow
async def test_a_batch_comes_back_from_its_file_as_it_was_trained_on_with_pictures_and_lora(tmp_path):
    model = make_vision_model(tmp_path / "model", "idefics3")
    settings = "tasks.parity.config.pictures=true", "model.lora_rank=2", "run.steps=3", "eval.every=0"
    mesh = mesh_for(model, tmp_path, *EVERYTHING, *settings)
    rows = await mesh.train()
    past = PastBatches(tmp_path / "run", print)
    stored = [sample for episode in past.episodes(1) for sample in past.samples(episode)]
    assert stored == [replace(sample, episode=0, stale=True) for sample in mesh.learner.batches[0]]
    assert any(row.get("train/imitated_tokens") for row in rows) and rows[-1]["train/reused_batches"] == 2


@pytest.mark.slow
async def test_batches_that_start_early_choose_by_the_steps_that_had_ended(tiny, tmp_path):
    mesh = mesh_for(tiny, tmp_path, *EVERYTHING, "engine.deterministic=false", "rollout.max_staleness=2")
    await asyncio.wait_for(mesh.train(), 100)
    assert "is gone" not in mesh.output.getvalue() and not (tmp_path / "run/set-aside").exists()
    for step in range(1, 8):
        played = [episode["item"] for episode in read_lines(tmp_path / f"run/episodes/train-{step:06d}.jsonl")]
        assert played[::4] == [spec.item for spec in mesh.run.experience.specs(step)]
