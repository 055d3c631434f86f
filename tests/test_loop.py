import json

import pytest

from rollmesh.cluster import launch
from rollmesh.config import load_config
from rollmesh.errors import Disagreement, Interrupted, RunError
from rollmesh.store.checkpoints import PARTS
from rollmesh.store.folder import RunFolder, find_checkpoint
from tests.support.learning import distance, tensors
from tests.support.local import LocalMesh, tiny_run, withhold

SCHEDULED = ["optim.warmup_steps=1", "optim.decay=cosine", "algorithm.minibatches=2"]


class Killed(BaseException):
    """Passes every handler, as a kill would."""


@pytest.fixture
def mesh_of(tiny, tmp_path):
    return lambda *overrides: LocalMesh(load_config([], [*tiny_run(tiny, tmp_path), *overrides]))


def before_update(mesh, step, action):
    update = mesh.learner.update

    async def watched(*args):
        if mesh.weights.version == step - 1:
            action()
        return await update(*args)

    mesh.learner.update = watched


def kill():
    raise Killed


def summary(mesh):
    return json.loads((mesh.run.folder.path / "summary.json").read_text())


def state(mesh):
    checkpoint = find_checkpoint(mesh.run.folder.path, print)
    return tensors(chunk for part in PARTS for chunk in checkpoint.chunks(part))


def results(mesh):
    rows = map(json.loads, (mesh.run.folder.path / "metrics.jsonl").read_text().splitlines())
    untimed = ({key: value for key, value in row.items() if not key.startswith("time/")} for row in rows)
    return [pytest.approx(row, rel=1e-3, abs=1e-5) for row in untimed]


@pytest.mark.slow
async def test_the_run_folder_follows_the_contract(mesh_of):
    mesh = mesh_of("run.steps=3")
    rows = await mesh.train()
    assert [(row["step"], "eval/parity/success_rate" in row) for row in rows] == [
        (0, True),
        (1, False),
        (2, True),
        (3, True),
    ]
    train = ["reward_mean", "reward_std", "reward_max", "success_rate", "entropy", "grad_norm", "logprob_gap"]
    others = {"rollout/episode_length", "rollout/valid_actions", "rollout/faults", "time/step"}
    assert rows[1].keys() >= {f"train/{name}" for name in train} | others
    expected = {"status": "finished", "steps": 3, "episodes": 24, "faults": 0, "success_rate": 0}
    assert [one["name"] for one in summary(mesh)["diagnoses"]] == ["turn_limit"]
    assert summary(mesh).items() >= expected.items()
    assert summary(mesh)["reward_mean"] == pytest.approx(sum(row["train/reward_mean"] for row in rows[1:]) / 3)
    assert load_config([str(mesh.run.folder.path / "config.yaml")]) == mesh.config


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.5, 1.5])
async def test_the_learner_trains_on_exactly_what_was_sampled(mesh_of, temperature):
    mesh, sampled = mesh_of("eval.every=0", "run.steps=2", f"rollout.temperature={temperature}"), []
    sample = mesh.sampler.sample

    async def watched(request, affinity):
        completion = await sample(request)
        sampled.append((request.prompt, completion.ids))
        return completion

    mesh.sampler.sample = watched
    rows = await mesh.train()
    assert sorted((one.context, one.sampled) for batch in mesh.learner.batches for one in batch) == sorted(sampled)
    assert len(sampled) == 2 * 8 * 2
    assert max(row["train/logprob_gap"] for row in rows) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        ["rollout={turn_limits: [1, 3], turn_limit_every: 2}"],
        ["algorithm.name=ppo", "kl={coef: 0.1, where: reward}", "critic={kind: separate, warmup_steps: 1}"],
        ["algorithm.name=ppo", "kl.coef=0.1", "model.lora_rank=2"],
    ],
    ids=["grpo", "ppo with a critic", "ppo with lora"],
)
@pytest.mark.slow
async def test_resuming_at_each_step_equals_an_unbroken_run(mesh_of, tmp_path, settings):
    unbroken = mesh_of(*SCHEDULED, *settings)
    await unbroken.train()
    broken = [*SCHEDULED, *settings, f"run.dir={tmp_path}/broken", "run.save_every=1", "run.keep_best=false"]
    for step in (1, 2, 3, 4):
        before_update(mesh := mesh_of(*broken), step, kill)
        with pytest.raises(Killed):
            await mesh.train()
        assert mesh.run.folder.checkpoints.steps() == [[], [1], [1, 2], [2, 3]][step - 1]
    await (mesh := mesh_of(*broken)).train()
    assert mesh.run.folder.checkpoints.steps() == [3, 4]
    assert [one.expected for one in results(mesh)] == results(unbroken)
    assert distance(state(mesh), state(unbroken)) < 1e-6


@pytest.mark.slow
async def test_steps_after_the_last_checkpoint_are_done_again_and_recorded_once(mesh_of):
    before_update(mesh := mesh_of("run.save_every=2"), 4, kill)
    with pytest.raises(Killed):
        await mesh.train()
    rows = await (mesh := mesh_of("run.steps=5", "rollout.groups=1")).train()
    assert [(row["step"], row.get("rollout/episodes")) for row in rows] == list(enumerate([None, 8, 8, 4, 4, 4]))
    assert summary(mesh)["episodes"] == 28


@pytest.mark.slow
async def test_a_stop_lets_the_update_finish_and_saves_it(mesh_of):
    mesh = mesh_of("eval.every=0")
    before_update(mesh, 2, mesh.run.stopper.ask)
    with pytest.raises(Interrupted):
        await mesh.train()
    assert (summary(mesh)["status"], summary(mesh)["steps"]) == ("stopped", 2)
    assert mesh.run.folder.checkpoints.steps() == [2]


@pytest.mark.slow
async def test_a_failure_inside_an_update_saves_nothing(mesh_of):
    def fail():
        raise RunError("half way")

    before_update(mesh := mesh_of("eval.every=0"), 2, fail)
    with pytest.raises(RunError, match="half way"):
        await mesh.train()
    assert (summary(mesh)["status"], mesh.run.folder.checkpoints.steps()) == ("failed", [])


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["run.seed=0", "model.lora_rank=4", "rollout.max_staleness=2"])
async def test_a_withheld_update_stops_the_run_with_its_cause(mesh_of, setting):
    withhold(mesh := mesh_of("eval.every=0", setting), 2)
    with pytest.raises(Disagreement, match="The engine holds other weights"):
        await mesh.train()
    assert (summary(mesh)["status"], summary(mesh)["diagnoses"][0]["name"]) == ("failed", "disagreement")
    assert mesh.run.folder.checkpoints.steps() == [2]


@pytest.mark.slow
async def test_gradients_that_stay_not_finite_stop_the_run(mesh_of):
    mesh = mesh_of()
    mesh.learner.worker.models.policy.network.model.model.norm.weight.register_hook(
        lambda gradient: gradient * float("nan")
    )
    with pytest.raises(RunError, match="not finite in 3 steps"):
        await mesh.train()


@pytest.mark.slow
async def test_the_best_checkpoint_outlives_the_recent_ones(mesh_of, monkeypatch):
    scores = iter([0.0, 0.2, 0.9, 0.5, 0.4, 0.3])
    figures = {
        "eval/parity/reward_mean": 0,
        "eval/parity/episodes": 4,
        "eval/parity/faults": 0,
        "eval/parity/dropped": 0,
    }
    monkeypatch.setattr(
        "rollmesh.driver.run.eval_metrics", lambda _: {**figures, "eval/parity/success_rate": next(scores)}
    )
    await (mesh := mesh_of("run.steps=5", "eval.every=1", "run.save_every=1")).train()
    assert mesh.run.folder.checkpoints.steps() == [2, 4, 5]
    assert find_checkpoint(mesh.run.folder.path, print, "best").step == 2


@pytest.mark.slow
async def test_a_new_run_starts_from_anothers_weights_with_a_fresh_optimizer(mesh_of, tmp_path):
    await (first := mesh_of("run.steps=2")).train()
    second = mesh_of("run.steps=1", "optim.lr=0", f"run.dir={tmp_path}/second")
    await second.train(start_from=find_checkpoint(first.run.folder.path, print))
    before, after = state(first), state(second)
    assert all(after[name].equal(value) for name, value in before.items() if "/" not in name)
    assert (before["model.norm.weight/step"], after["model.norm.weight/step"]) == (2, 1)


@pytest.mark.slow
async def test_a_command_with_nothing_to_do_removes_no_checkpoint(mesh_of, tiny, tmp_path):
    await (mesh := mesh_of("run.keep=9", "run.save_every=1", "eval.every=0")).train()
    stored = (mesh.run.folder.path / "config.yaml").read_text()
    launch.train(load_config([], [*tiny_run(tiny, tmp_path), "run.steps=2", "eval.every=0"]), mesh.run.console)
    assert "already at step 4" in mesh.output.getvalue()
    assert (mesh.run.folder.checkpoints.steps(), (mesh.run.folder.path / "config.yaml").read_text()) == (
        [1, 2, 3, 4],
        stored,
    )


def test_the_lone_survivor_of_an_outage_is_not_the_best(tmp_path):
    folder = RunFolder(tmp_path)
    for step, rate, episodes in ((10, 0.9, 64), (20, 1.0, 1)):
        figures = {"success_rate": rate, "reward_mean": rate, "episodes": episodes, "dropped": 64 - episodes}
        folder.record(step, {f"eval/desk/{name}": value for name, value in figures.items()})
    assert folder.best_step([10, 20]) == 10
