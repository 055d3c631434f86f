"""No finished episode is played again, whatever ends the command or the Learner."""

import asyncio
import json
import shutil
from contextlib import suppress

import PIL.Image
import pytest

from rollmesh import EnvFault, Observation
from rollmesh.errors import CannotHeal, Disagreement, LearnerLost
from rollmesh.rollout.collect import Collection
from rollmesh.store.files import read_lines
from tests.support.rig import Counter, Rig, configure, first, hang

pytestmark = pytest.mark.slow


class Killed(BaseException):
    """Passes every handler, as a kill would."""


class Learner(Counter):
    """Keeps what it is given. Its updates' figures differ from those of a learner with another `rounding`."""

    def __init__(self, failures=(), error=Killed, rounding=0.0):
        super().__init__()
        self.failures, self.error, self.rounding = list(failures), error, rounding
        self.batches, self.published = {}, []

    async def update(self, samples, *settings):
        await asyncio.sleep(0.05)  # batches that are played ahead end meanwhile
        if self.failures[:1] == [step := int(self.weight[0]) + 1]:
            self.failures.pop(0)
            raise self.error("the worker has died")
        self.batches[step] = samples
        return await super().update(samples, *settings) | {"train/grad_norm": step + self.rounding}

    async def publish(self, version):
        self.published.append(version)


class Healed(Collection):
    plays_on = True

    def __init__(self, rig, learner):
        super().__init__(rig.config.tasks, rig, rig, rig.renderer, rig.config.faults.retries)
        self.restarts, self.learner, self.lost = rig.run.restarts, learner, asyncio.Event()

    async def probe(self, request):
        return await super().probe(request, replicas=1)

    async def unless_learner_lost(self, work):
        work = asyncio.ensure_future(work)
        while not (await asyncio.wait([work], timeout=0.01))[0]:
            if self.lost.is_set():
                self.lost.clear()
                raise LearnerLost("the worker has died")
        return work.result()

    async def replace_learner(self, lost):
        self.restarts.spend(lost)
        self.learner.weight[:] = 0
        self.learner.rounding += 1e-7


@pytest.fixture
def rig(tmp_path):
    def make(learner, *overrides):
        rig = Rig(configure(f"run={{dir: {tmp_path}, steps: 5, save_every: 2}}", *overrides))
        rig.run.folder.warn = rig.run.console.warn
        rig.collection, rig.learner = Healed(rig, learner), learner
        return rig

    return make


async def killed(rig):
    with suppress(Killed):
        await rig.train(rig.learner)
        raise AssertionError("it was not killed")
    await rig.run.logged.abandon()
    return rig


async def killed_when(rig, condition):
    training = asyncio.create_task(rig.train(rig.learner))
    while not condition():
        assert not training.done(), training.result()
        await asyncio.sleep(0.01)
    training.cancel()
    await asyncio.gather(training, return_exceptions=True)
    await rig.run.logged.abandon()
    return rig


def logged(folder):
    return sum("episode" in line for path in folder.glob("episode-log/*") for line in read_lines(path))


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("step", [1, 2, 4, 5])
async def test_after_a_kill_each_episode_is_played_once_and_each_row_stays(rig, staleness, step):
    settings = "eval.every=1", "run.keep_best=false", f"rollout.max_staleness={staleness}"
    before = await killed(rig(Learner([step]), *settings))
    rows, after = before.rows, rig(Learner(), *settings)
    assert (await after.train(after.learner))[:step] == rows
    assert [row["step"] for row in after.rows] == list(range(6))
    assert len(before.seen("reset") + after.seen("reset")) == 5 * 2 + 6 * 2
    assert after.learner.weight == 5 and list(after.learner.batches) == list(range((step - 1) // 2 * 2 + 1, 6))


@pytest.mark.parametrize("evaluating", [False, True])
async def test_of_a_batch_that_was_under_way_only_the_unfinished_episode_is_played(rig, tmp_path, evaluating):
    settings = "run.steps=1", "rollout.n=3", f"eval={{every: {int(evaluating)}, episodes: 3}}"
    await killed_when(rig(Learner(), *settings).trouble("finish", hang, first(1)), lambda: logged(tmp_path) == 2)
    rows = await (after := rig(Learner(), *settings)).train(after.learner)
    assert len(after.seen("reset")) == 1 + 6 * evaluating and rows[-1]["rollout/episodes"] == 3


async def test_tokens_pictures_and_faults_come_back_as_they_were(rig, tmp_path):
    picture = Observation("look", [PIL.Image.new("RGB", (4, 3), "red")])

    async def show():
        return picture

    before = rig(Learner([2]), "run.save_every=0").trouble("reset", show).trouble("step", EnvFault("down"), first(1))
    await killed(before)
    stored = {path.name: path.read_bytes() for path in tmp_path.glob("episodes/*")}
    shutil.rmtree(tmp_path / "episodes")
    await (after := rig(Learner(), "run.steps=2")).train(after.learner)
    assert after.learner.batches[1] == before.learner.batches[1] and not after.seen("reset")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("episodes/*")} == stored and len(stored) == 3
    assert after.learner.batches[1][0].images[0].png == before.learner.batches[1][0].images[0].png


async def test_a_torn_last_line_is_harmless_and_a_damaged_one_costs_its_episode(rig, tmp_path):
    await killed(rig(Learner([2]), "run.save_every=0"))
    first_step, second_step = sorted(tmp_path.glob("episode-log/*"))
    first_step.write_bytes(first_step.read_bytes() + b'{"group":"')
    second_step.write_bytes(second_step.read_bytes().replace(b'"calls"', b'"cal', 1))
    await killed(after := rig(Learner([2]), "run.save_every=0"))
    assert len(after.seen("reset")) == 1 and after.output.getvalue().count("damaged") == 1
    await (last := rig(Learner(), "run.steps=2")).train(last.learner)
    assert not last.seen("reset")


@pytest.mark.parametrize(("rounding", "stale"), [(0.0, False), (1e-7, True)])
async def test_stored_episodes_are_stale_only_where_the_redone_weights_differ(rig, rounding, stale):
    await killed(rig(Learner([4])))
    await killed(rig(Learner([4], rounding=rounding), "run.save_every=1"))
    await (after := rig(Learner())).train(after.learner)
    by_step = {step: {one.stale for one in batch if not one.probe} for step, batch in after.learner.batches.items()}
    assert by_step == {4: {stale}, 5: {False}}


@pytest.mark.parametrize(
    "change", ["rollout.temperature=0.5", "tasks.walk.config.sights=[a, b]", "tasks.walk.max_turns=1", "rollout.n=3"]
)
async def test_episodes_that_no_longer_apply_are_set_aside(rig, tmp_path, change):
    await killed(rig(Learner([4])))
    rows = await (after := rig(Learner(), change)).train(after.learner)
    assert len(after.seen("reset")) == sum(row["rollout/episodes"] for row in rows[2:])
    kept = [line for path in tmp_path.glob("set-aside/*") for line in read_lines(path)]
    assert sum("episode" in line for line in kept) == 4
    assert "2 stored episode(s) of train-000003 were played under other settings" in after.output.getvalue()


@pytest.mark.parametrize(
    "change",
    ["tasks.walk.config.url=http://other:2/a", "tasks.walk.timeouts.step=9", "run.steps=4", "learner.workers=2"],
)
async def test_a_new_address_limit_or_size_plays_nothing_again(rig, change):
    address = "tasks.walk.config.url=http://host:1/a"
    before = await killed(rig(Learner([4]), address))
    rows, after = before.rows, rig(Learner(), address, change)
    assert (await after.train(after.learner))[:3] == rows
    assert len(after.seen("reset")) == 2 * (len(after.rows) - 4)


async def test_an_edit_of_the_users_code_sets_its_episodes_aside(rig, tmp_path_factory):
    (file := tmp_path_factory.mktemp("code") / "mine.py").write_text("PAY = 1")
    setting = f"tasks.walk.config.reward={file}:pay"
    await killed(rig(Learner([1]), setting))
    await killed(same := rig(Learner([1]), setting))
    file.write_text("PAY = 2")
    await killed(edited := rig(Learner([1]), setting))
    assert (len(same.seen("reset")), len(edited.seen("reset"))) == (0, 2)


async def test_another_rate_keeps_the_episodes_but_neither_the_rows_nor_the_evaluations(rig, tmp_path):
    settings = "eval.every=3", "run.keep_best=false"
    before = await killed(rig(Learner([4]), *settings))
    rows, after = before.rows, rig(Learner(), *settings, "optim.lr=1")
    assert (await after.train(after.learner))[:3] == rows[:3] and after.rows[3] != rows[3]
    assert len(after.seen("reset")) == 2 + 2 * 2
    assert {one.stale for one in after.learner.batches[4] if not one.probe} == {True}
    assert ["eval-000003" in path.name for path in tmp_path.glob("set-aside/*")] == [True, True]


async def test_episodes_of_a_run_without_a_log_are_set_aside_and_not_deleted(rig, tmp_path):
    await killed(rig(Learner([4])))
    shutil.rmtree(tmp_path / "episode-log")
    stored = (tmp_path / "episodes/train-000003.jsonl").read_bytes()
    await (after := rig(Learner())).train(after.learner)
    assert (tmp_path / "set-aside/episodes-1-train-000003.jsonl").read_bytes() == stored


async def test_a_batch_that_the_learner_disagreed_with_does_not_stop_the_next_command(rig, tmp_path):
    with pytest.raises(Disagreement):
        await (before := rig(Learner([2], Disagreement))).train(before.learner)
    await (after := rig(Learner(), "run.steps=2")).train(after.learner)
    assert len(after.seen("reset")) == 2 and len(list(tmp_path.glob("set-aside/train-000002.*"))) == 1


async def test_a_broken_item_stays_dropped_when_its_step_is_redone(rig):
    before = rig(Learner([1]), "faults={retries: 0, patience: 60}")
    broken = before.run.schedule.training(1)[0].item
    await killed(before.trouble("reset", EnvFault("down"), lambda _, seed: seed == broken))
    await (after := rig(Learner(), "run.steps=2")).train(after.learner)
    assert not after.seen("reset") and [row["rollout/dropped"] for row in after.rows] == [2, 0]


async def test_a_flipped_bit_is_found_and_the_log_reaches_back_to_the_checkpoint_before(rig, tmp_path):
    await killed(rig(Learner([5])))
    assert sorted(path.name[:12] for path in tmp_path.glob("episode-log/*")) == [f"train-00000{n}" for n in (3, 4, 5)]
    (file,) = tmp_path.glob("checkpoints/step-000004/model-*")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    await (after := rig(Learner())).train(after.learner)
    assert "does not match its checksum; using step 2 instead" in after.output.getvalue()
    assert after.learner.weight == 5 and not after.seen("reset")


@pytest.mark.parametrize(("minutes", "saved"), [(1e-6, [1, 2, 3]), (30, [3]), (0, [3])])
async def test_checkpoints_also_go_by_time(rig, minutes, saved):
    run = rig(Learner(), f"run={{steps: 3, save_every: 0, keep: 9, save_minutes: {minutes}}}")
    await run.train(run.learner)
    assert run.run.folder.checkpoints.steps() == saved


@pytest.mark.parametrize("name", [".summary.json.partial", "episodes/.train-000002.jsonl.partial"])
async def test_a_full_disk_is_waited_out(rig, tmp_path, name):
    async def fill():
        (tmp_path / name).symlink_to("/dev/full")  # a failed write removes it

    run = rig(Learner(), "faults.patience=60").trouble("reset", fill, lambda count, _: count == 3)
    assert len(await run.train(run.learner)) == 5
    assert "No space left on device" in run.output.getvalue()


STEPS_SEEN = []


def note_step(step):
    STEPS_SEEN.append(step)


@pytest.mark.parametrize("staleness", [0, 1])
async def test_a_lost_learner_is_replaced_and_redoes_its_updates_even_if_it_is_lost_again(rig, staleness):
    STEPS_SEEN.clear()
    settings = "run.save_every=0", f"run.callbacks=[{__name__}:note_step]", f"rollout.max_staleness={staleness}"
    run = rig(Learner([4, 2], LearnerLost), *settings)
    rows = await run.train(run.learner)
    assert [row["step"] for row in rows] == STEPS_SEEN == [1, 2, 3, 4, 5]
    assert (run.learner.weight, len(run.seen("reset")), run.summary["restarts"]) == (5, 10, 2)
    assert run.learner.published == [0, 1, 2, 3, 3, 4, 5]
    assert all(one.stale and one.recovered for one in run.learner.batches[4])
    assert not any(one.recovered for one in run.learner.batches[5]) or staleness


async def test_an_update_that_is_made_again_does_not_wait_for_its_dropped_groups(rig):
    run = rig(Learner([1], LearnerLost), "run.steps=1", "rollout.groups=2", "faults.retries=0")
    broken = run.run.schedule.training(1)[0].item
    await run.trouble("reset", EnvFault("down"), lambda _, seed: seed == broken).train(run.learner)
    assert (len(run.seen("reset")), run.summary["dropped"]) == (4, 2)


async def test_a_checkpoint_from_before_any_update_names_its_weights_as_the_run_did(rig):
    run = rig(Learner(), "run.steps=2", "filter.drop_equal=true")
    await run.train(run.learner)
    assert run.run.folder.checkpoints.latest(print).weights == run.run.logged.weights[2] == ""


async def test_episodes_go_on_while_the_learner_is_replaced(rig):
    run = rig(Learner(), "run={steps: 2, save_every: 0}")

    async def lose_the_learner_and_wait_for_the_next():
        run.collection.lost.set()
        while "redid the update of step 1" not in run.output.getvalue():
            await asyncio.sleep(0.01)

    await run.trouble("finish", lose_the_learner_and_wait_for_the_next, lambda count, _: count == 4).train(run.learner)
    assert (run.learner.weight, len(run.seen("reset")), run.summary["faults"]) == (2, 4, 0)


async def test_restarts_are_counted_since_the_last_progress(rig, tmp_path):
    run = rig(Learner([1, 1, 2, 2, 3, 3, 3], LearnerLost), "faults.restarts=2")
    with pytest.raises(CannotHeal, match=r"the worker has died; 2 restart\(s\) have brought no progress"):
        await run.train(run.learner)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["steps"], summary["diagnoses"][0]["name"]) == ("failed", 2, "cannot_heal")


async def test_a_learner_that_is_lost_during_an_outage_is_replaced_although_the_canary_waits_for_its_weights(rig):
    run = rig(Learner(), "run.steps=1", "faults={retries: 0, patience: 5}").trouble("reset", EnvFault("down"), first(2))

    async def lose_the_weights():
        run.collection.lost.set()
        await hang()

    async with asyncio.timeout(30):
        await run.trouble("generate", lose_the_weights, first(1)).train(run.learner)
    assert (run.summary["restarts"], run.summary["episodes"]) == (1, 2)
