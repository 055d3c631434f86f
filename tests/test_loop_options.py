"""The loop's options, through the real episode path, engine and learner."""

import asyncio
import json
import statistics
import zlib

import pytest

from rollmesh import Outcome
from rollmesh.config import load_config
from rollmesh.errors import Disagreement, EnvFault, InputError, Interrupted
from rollmesh.harness.guard import GuardedEnv
from tests.support.learning import distance, tensors
from tests.support.local import LocalMesh, LocalSessions, tiny_run
from tests.support.plugins import ByItem

LETTERS = "tasks.parity={env: 'tests.support.plugins:Letters', max_tokens: 1}"


@pytest.fixture
def mesh_of(tiny, tmp_path):
    return lambda *overrides: LocalMesh(load_config([], [*tiny_run(tiny, tmp_path), "eval.every=0", *overrides]))


def episodes(mesh, step, side="train"):
    path = mesh.run.folder.path / "episodes" / f"{side}-{step:06d}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def before_each_step(monkeypatch, action):
    """Await `action(turn)` in every episode."""

    class Watched(GuardedEnv):
        turn = 0

        async def step(self, reply):
            self.turn += 1
            await action(self.turn)
            return await super().step(reply)

    async def open_watched(self, task, isolated):
        return Watched(self.tasks[task])

    monkeypatch.setattr(LocalSessions, "open", open_watched)


@pytest.mark.extended
@pytest.mark.parametrize("critic", ["head", "separate"])
@pytest.mark.slow
async def test_ppo_learns_from_one_rollout_an_update(mesh_of, critic):
    settings = "algorithm.name=ppo", f"critic={{kind: {critic}, head_lr: 3e-3}}", "rollout={n: 1, groups: 1}"
    rows = await mesh_of(LETTERS, *settings, "run={steps: 80, save_every: 0}").train()
    rewards = [row["train/reward_mean"] for row in rows]
    assert statistics.fmean(rewards[-15:]) > statistics.fmean(rewards[:15]) + 1


@pytest.mark.slow
@pytest.mark.parametrize("critic", ["head", "separate"])
async def test_the_critic_alone_learns_in_its_warm_up(mesh_of, critic):
    mesh = mesh_of("algorithm.name=ppo", f"critic={{kind: {critic}, head_lr: 3e-3, warmup_steps: 8}}", "run.steps=8")
    start = tensors(mesh.learner.worker.weights())
    rows = await mesh.train()
    assert rows[-1]["train/value_loss"] < rows[0]["train/value_loss"] / 2
    assert distance(tensors(mesh.learner.worker.weights()), start) == 0


@pytest.mark.extended
@pytest.mark.parametrize(("where", "estimator"), [("loss", "low_var_kl"), ("reward", "kl")])
@pytest.mark.slow
async def test_kl_holds_the_policy_near_its_reference(mesh_of, tmp_path, where, estimator):
    async def drift(coef):
        settings = (
            f"kl={{coef: {coef}, where: {where}, estimator: {estimator}}}",
            f"run={{dir: {tmp_path}/{coef}, steps: 12}}",
        )
        rows = await mesh_of(LETTERS, "rollout.n=16", *settings).train()
        assert abs(rows[0]["train/kl"]) < 1e-5
        return statistics.fmean(row["train/kl"] for row in rows[-4:])

    assert await drift(5) < await drift(1e-9) / 1.5


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["{keep: 0.5}", "{keep: 0.5, by: std_rev}", "{drop_equal: true}"])
async def test_every_episode_is_trained_filtered_or_dropped(mesh_of, monkeypatch, setting):
    calls = iter(range(10**6))

    async def sometimes_fail(_):
        if next(calls) % 7 == 0:
            raise EnvFault("gone")

    before_each_step(monkeypatch, sometimes_fail)
    mesh = mesh_of(f"filter={setting}", "rollout={groups: 6, n: 2}", "faults.retries=0")
    rows = await mesh.train()
    for row, batch in zip(rows, mesh.learner.batches, strict=True):
        trained = len({(one.group, one.episode) for one in batch})
        assert trained + row["rollout/filtered"] + row["rollout/dropped"] == 12
        assert trained == sum(one["calls"][0]["advantage"] is not None for one in episodes(mesh, row["step"]))
    assert all(sum(row[f"rollout/{key}"] for row in rows) for key in ("filtered", "dropped"))


@pytest.mark.slow
async def test_a_filter_that_rejects_everything_does_not_block_the_run(mesh_of):
    mesh = mesh_of("filter.drop_equal=true", "tasks.parity={env: maze, reply_prefix: 'east or west '}")
    assert [row["rollout/filtered"] for row in await mesh.train()] == [8] * 4
    assert not mesh.learner.batches


class HalfSolved(ByItem):
    """Every reply earns something else, but only on odd items does its component `right` vary too."""

    async def step(self, reply):
        checksum = zlib.crc32(reply.encode())
        right = checksum % 97 * (self.item % 2)
        return Outcome(await self.reset(self.item), checksum / 2**32, done=True, components={"right": right})


HALF_SOLVED = "tasks.parity.env=tests.test_loop_options:HalfSolved", "filter={drop_equal: true, metric: right}"


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
async def test_refilling_plays_until_the_batch_is_full_and_keeps_every_episode(mesh_of, staleness):
    mesh = mesh_of(*HALF_SOLVED, "filter.refill=9", f"rollout={{groups: 3, max_staleness: {staleness}}}")
    rows = await mesh.train()
    for row, batch in zip(rows, mesh.learner.batches, strict=True):
        stored = episodes(mesh, row["step"])
        odd = sorted({one["group"] for one in stored if one["item"] % 2})
        assert sorted({one.group for one in batch if not one.probe}) == odd[:3]
        assert sorted({one["group"] for one in stored if one["calls"][0]["advantage"] is not None}) == odd[:3]
        assert row["rollout/refills"] == odd[2] // 3
        assert len(stored) == row["rollout/episodes"] == 12 * (1 + row["rollout/refills"])
        assert row["rollout/filtered"] == len(stored) - 12
    assert any(row["rollout/refills"] for row in rows) and "filter.refill" not in mesh.output.getvalue()


@pytest.mark.slow
async def test_a_resumed_run_refills_with_the_same_items(mesh_of, tmp_path):
    settings = *HALF_SOLVED, "filter.refill=9"
    await (unbroken := mesh_of(*settings, f"run.dir={tmp_path}/unbroken")).train()
    await mesh_of(*settings, "run.steps=2").train()
    rows = await (resumed := mesh_of(*settings)).train()
    expected, found = ([one["item"] for step in (3, 4) for one in episodes(mesh, step)] for mesh in (unbroken, resumed))
    assert found == expected and rows[2]["rollout/refills"] + rows[3]["rollout/refills"]


async def test_refilling_plays_only_the_task_that_is_short_and_ends_with_a_warning(mesh_of):
    alike = "tasks.alike.env=tests.support.plugins:ByItem"
    mesh = mesh_of(alike, "filter={drop_equal: true, refill: 2}", "run.steps=1")
    await mesh.train()
    assert [one["task"] for one in episodes(mesh, 1)] == ["parity"] * 8 + ["alike"] * 24
    assert "step 1 trains on 2 of 4 groups: after 2 further batch(es)" in mesh.output.getvalue()


async def test_a_filter_on_a_component_that_nothing_reports_is_refused(mesh_of):
    with pytest.raises(InputError, match="has a component 'rihgt'; it may be reward, success, right"):
        await mesh_of(*HALF_SOLVED, "filter.metric=rihgt").train()


async def test_the_length_penalty_is_stored_and_reported_in_training_alone(mesh_of):
    settings = "tasks.parity.env=tests.support.plugins:ByItem", "reward={overlong_buffer: 4, overlong_factor: 2}"
    mesh = mesh_of(*settings, "run.steps=1", "eval={every: 1, at_start: false}")
    (row,) = await mesh.train()
    penalties = [-len(one["calls"][0]["sampled"]) / 2 for one in episodes(mesh, 1)]
    assert [one["reward"] - 1 - one["item"] for one in episodes(mesh, 1)] == penalties
    assert row["train/parity/reward/overlong_penalty"] == statistics.fmean(penalties) < 0
    assert {one["reward"] - 1 - one["item"] for one in episodes(mesh, 1, "eval")} == {0}


def by_place(groups):
    return [range(len(group.episodes)) for group in groups]


@pytest.mark.slow
async def test_a_users_advantages_and_loss_train_with_a_reference_that_no_kl_asks_for(mesh_of):
    own = "algorithm={name: 'tests.test_loop_options:by_place', loss: 'tests.support.objective:entangled'}"
    mesh = mesh_of(own, "run.steps=2")
    rows = await mesh.train()
    assert [one["calls"][0]["advantage"] for one in episodes(mesh, 1)] == [0, 1, 2, 3] * 2
    assert all(one.reading.reference for one in mesh.learner.batches[0])
    assert rows[0]["train/kl"] < 1e-9 < rows[1]["train/kl"]


@pytest.mark.slow
async def test_the_turn_limit_grows_with_the_step_also_after_a_resume_on_its_boundary(mesh_of):
    settings = "rollout={turn_limits: [1, 3, 4], turn_limit_every: 2}", "eval={every: 9, at_start: false}"
    await mesh_of(*settings, "run.steps=2").train()
    rows = await (mesh := mesh_of(*settings, "run.steps=7")).train()
    assert [(row["rollout/turn_limit"], row["rollout/episode_length"]) for row in rows] == [
        (limit, limit) for limit in (1, 1, 3, 3, 4, 4, 4)
    ]
    assert {len(one["turns"]) for one in episodes(mesh, 2, "eval")} == {4}


@pytest.mark.slow
async def test_an_epoch_visits_each_training_row_of_each_task(tiny, tmp_path):
    overrides = [one for one in tiny_run(tiny, tmp_path) if not one.startswith("run.steps")]
    mix = "data.train=[{task: parity, groups: 12, n: 2}, {task: maze, groups: 1, n: 3}]", "tasks.maze.config.length=1"
    mesh = LocalMesh(load_config([], [*overrides, *mix, "tasks.maze.holdout=0.8", "run.epochs=2", "eval.every=0"]))
    assert len(await mesh.train()) == 2 * 36 // 12
    played = [one["item"] for step in range(1, 7) for one in episodes(mesh, step) if one["task"] == "parity"]
    assert (len(set(played)), {played.count(item) for item in played}) == (36, {2 * 2})
    assert sum(one["task"] == "maze" for one in episodes(mesh, 1)) == 3


def test_epochs_need_a_data_set(mesh_of):
    with pytest.raises(InputError, match="no training task is a data set"):
        mesh_of(LETTERS, "run.epochs=1")


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [1, 2])
async def test_sampling_runs_ahead_by_no_more_than_the_staleness(mesh_of, staleness):
    mesh = mesh_of(f"rollout.max_staleness={staleness}", "run.steps=6", "eval.every=3")
    rows = await mesh.train()

    def lags(step, side="train"):
        return {step - call["version"] for one in episodes(mesh, step, side) for call in one["calls"]}

    assert max(max(lags(step)) for step in range(1, 7)) == 1 + staleness
    assert lags(3, "eval") == lags(6, "eval") == {0}
    probed = [any(one.probe for one in batch) for batch in mesh.learner.batches]
    assert any(probed) and probed == ["time/probe" in row for row in rows[1:]]
    assert all(row["train/logprob_gap"] < 1e-5 and row["rollout/episodes"] == 8 for row in rows[1:])


@pytest.mark.slow
async def test_an_episode_goes_on_across_a_change_of_weights(mesh_of, monkeypatch):
    mesh, waited = mesh_of("rollout.max_staleness=1", "run.steps=3"), []

    async def hold_the_second_batch(turn):
        if turn == 1:
            waited.append(None)
            if 8 < len(waited) <= 16:
                while mesh.sampler.version < 1:
                    await asyncio.sleep(0.01)

    before_each_step(monkeypatch, hold_the_second_batch)
    rows = await mesh.train()
    assert {tuple(call["version"] for call in one["calls"]) for one in episodes(mesh, 2)} == {(0, 1)}
    assert [one.stale for one in mesh.learner.batches[1] if not one.probe] == [True, False] * 8
    assert (rows[1]["rollout/staleness"], rows[1]["rollout/faults"]) == (0.5, 0)


@pytest.mark.slow
async def test_weights_older_than_the_staleness_allows_stop_the_run(mesh_of):
    mesh = mesh_of("rollout.max_staleness=1")
    sample = mesh.sampler.sample

    async def stuck(request, affinity):
        completion = await sample(request)
        return type(completion)(completion.ids, completion.logprobs, 0)

    mesh.sampler.sample = stuck
    with pytest.raises(Disagreement, match="version 0 in place of 1 to 2"):
        await mesh.train()


@pytest.mark.slow
async def test_a_stop_abandons_the_batches_ahead_and_the_run_resumes(mesh_of, monkeypatch):
    mesh, turns = mesh_of("rollout.max_staleness=2"), []

    async def stall_after_the_first_batch(turn):
        turns.append(turn)
        if turn == 1 and turns.count(1) > 8:
            if mesh.weights.version == 1:
                mesh.run.stopper.ask()
            await asyncio.Event().wait()

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        before_each_step(patch, stall_after_the_first_batch)
        await mesh.train()
    await asyncio.sleep(0.1)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert [row["step"] for row in await mesh_of("rollout.max_staleness=2").train()] == [1, 2, 3, 4]
