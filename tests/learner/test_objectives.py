"""PPO, KL, stale tokens and LoRA in one process. test_sharding.py puts the same to each backend."""

from dataclasses import replace

import pytest

from rollmesh.errors import Disagreement
from rollmesh.types import Sample
from tests.support.learning import distance, make_batch, make_worker, tensors
from tests.support.models import load_model, make_model
from tests.support.objective import EVERYTHING, Plain, flat, read_and_differentiate

LORA, SEPARATE = "model.lora_rank=4", "critic.kind=separate"


@pytest.mark.parametrize("layout", ["token_budget=4096", "token_budget=1", "gradient_checkpointing=true"])
@pytest.mark.parametrize("models", [[], [SEPARATE], [LORA], [LORA, SEPARATE]], ids=str)
@pytest.mark.slow
def test_readings_and_gradient_match_float64(tiny, models, layout):
    plain = Plain(tiny, [*EVERYTHING, *models, f"learner.{layout}"])
    batch = plain.batch()
    readings, gradient = read_and_differentiate(tiny, plain.settings, plain.chunks(), batch)
    assert flat(readings) == pytest.approx(flat(one.reading for one in batch), abs=1e-4)
    assert distance(gradient, plain.gradient(batch)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "loaded"), [([], False), (["kl.coef=0.1"], True), (["kl.coef=0.1", LORA], False)])
def test_a_reference_is_loaded_only_where_one_is_needed(tiny, settings, loaded):
    assert (make_worker(tiny, *settings).models.reference is not None) == loaded


def moved(worker, batch, **options):
    """How far an update moves the policy, the critic's body and the value head."""
    before = tensors([*worker.state("model"), *worker.state("critic")])
    worker.update(batch, lr=1e-3, seed=0, **options)
    after = tensors([*worker.state("model"), *worker.state("critic")])
    steps = {name: (after[name] - value).abs().max().item() for name, value in before.items()}
    prefixes = "model.", "critic.model.", "critic.value_head."
    return [max((step for name, step in steps.items() if name.startswith(one)), default=0) for one in prefixes]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "body"), [("{kind: head}", 0), ("{kind: separate, lr: 4e-3}", 2e-3)])
@pytest.mark.parametrize("critic_only", [False, True])
def test_each_part_moves_at_its_own_rate(tiny, kind, body, critic_only):
    """Adam's first step is as long as the rate. Here the schedule is at half of each."""
    plain = Plain(tiny, [*EVERYTHING, f"critic={kind}", "optim.lr=2e-3", "critic.head_lr=0.01"])
    worker = make_worker(tiny, *plain.settings)
    for chunk in plain.chunks():
        worker.restore(chunk)
    expected = [0 if critic_only else 1e-3, body, 5e-3]
    assert moved(worker, plain.batch(), critic_only=critic_only) == pytest.approx(expected, rel=1e-2)


def test_a_critic_may_be_another_model(tiny, tmp_path):
    small = make_model(tmp_path, hidden_size=32, tie_word_embeddings=False)
    state = tensors(make_worker(tiny, "algorithm.name=ppo", SEPARATE, f"critic.path={small}").state("critic"))
    assert state["critic.value_head.weight"].shape == (1, 32)
    assert not any("lm_head" in name for name in state)


def test_lora_publishes_and_stores_its_adapters_alone(tiny):
    worker = make_worker(tiny, LORA, "model.lora_targets=[q_proj]")
    worker.update(make_batch(load_model(tiny)), lr=1e-3, seed=0)
    names = {f"model.layers.{n}.self_attn.q_proj.lora_{part}.default.weight" for n in (0, 1) for part in "AB"}
    assert tensors(worker.weights()).keys() == tensors(worker.state("model")).keys() == names


def test_a_probe_is_compared_and_not_trained_on(tiny):
    batch = make_batch(load_model(tiny))
    stale = [replace(one, stale=True) for one in batch]
    probe = Sample(batch[0].context, batch[0].sampled, batch[0].logprobs, 1.0, 0.0, probe=True)
    plain, probed = (make_worker(tiny, "algorithm.entropy_coef=0.1") for _ in range(2))
    expected, found = plain.update(batch, 1e-3, 0), probed.update([*stale, probe], 1e-3, 0)
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)
    with pytest.raises(Disagreement):
        probed.update([*stale, probe], 1e-3, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "steps"), [(9, 1), (4, 3), (1, 9)])
def test_minibatches_by_their_size(tiny, size, steps):
    worker = make_worker(tiny, f"algorithm.minibatch_episodes={size}")
    worker.update(make_batch(load_model(tiny)), lr=0.0, seed=0)
    assert tensors(worker.state("optimizer"))["model.norm.weight/step"] == steps


def test_minibatches_by_their_turns(tiny):
    batch = make_batch(load_model(tiny))
    worker = make_worker(tiny, f"algorithm.minibatch_turns={len(batch) - 1}")
    worker.update(batch, lr=0.0, seed=0)
    assert tensors(worker.state("optimizer"))["model.norm.weight/step"] == 2
