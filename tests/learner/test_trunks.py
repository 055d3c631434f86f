"""A prefix that several passes share gives the gradient of each call alone."""

import gc
import random
import weakref

import pytest
import torch

from rollmesh.learner.backend import rank_and_size
from rollmesh.learner.trunk import Trunk
from rollmesh.types import Sample
from tests.learner.test_out_of_memory import in_first_block, sabotage
from tests.learner.test_worker import WINDOWED
from tests.support.learning import distance, first_gradient, make_worker, reference_gradient
from tests.support.models import load_model, make_model, reference_logprobs
from tests.support.objective import EVERYTHING, LOSSES, Plain, flat, moves_in_float64, moves_of_worker
from tests.support.objective import read_and_differentiate as read_and_learn
from tests.support.vision import IMAGE, picture

SMALL = "learner.token_budget=1"


@torch.no_grad()
def rewritten(model, turns=(7, 5, 1), opening=(), images=()):
    """Episodes whose history keeps only the first token of each reply."""
    draw, samples = random.Random(0), []
    for number, count in enumerate(turns):
        context, advantage = (*opening, *draw.choices(range(20, 200), k=20)), draw.uniform(-1, 1)
        for _ in range(count):
            sampled = tuple(draw.choices(range(20, 200), k=8))
            logprobs = tuple(reference_logprobs(model, context, sampled, 0.8, images).tolist())
            samples.append(Sample(context, sampled, logprobs, 0.8, advantage, number, 0, images))
            context += (sampled[0], *draw.choices(range(200, 300), k=2))
    return samples


def gradient(folder, batch, settings=(), fails_in=None):
    worker = make_worker(folder, "optim.grad_clip=0", SMALL, *settings)
    assert any(one.trunk for one in worker.plan(worker.models.keyed(batch)))
    if fails_in and rank_and_size()[0] == 0:
        sabotage(in_first_block(worker.models.policy), *fails_in)
    found = first_gradient(worker, batch)
    assert worker.budget.trunks == (not fails_in)
    return found


@pytest.mark.parametrize("recomputed", [False, True])
def test_one_worker(tiny, recomputed):
    batch = rewritten(model := load_model(tiny))
    found = gradient(tiny, batch, [f"learner.gradient_checkpointing={recomputed}"])
    assert distance(found, reference_gradient(model, batch)) < 1e-5


def test_a_trunk_without_terms(tiny):
    batch = [one for end in range(3, 9) for one in rewritten(load_model(tiny), (1,), (*range(20, 120), end))]
    assert distance(gradient(tiny, batch), reference_gradient(load_model(tiny), batch)) < 1e-5


@pytest.mark.parametrize("recomputed", [False, True])
def test_nothing_of_a_trunk_outlives_its_passes(tiny, monkeypatch, recomputed):
    from rollmesh.learner import trunk

    keys, keep = [], trunk._keep
    monkeypatch.setattr(trunk, "_keep", lambda *given: keys.append(weakref.ref(given[2])) or keep(*given))
    worker = make_worker(tiny, SMALL, f"learner.gradient_checkpointing={recomputed}", "algorithm.minibatches=2")
    worker.update(rewritten(load_model(tiny)), lr=0.0, seed=0)
    gc.collect()
    assert keys and all(key() is None for key in keys)


def test_a_model_that_does_not_hand_on_its_keys_gets_no_trunks(tiny, monkeypatch):
    monkeypatch.setattr("transformers.LlamaModel.__call__", lambda self, sharing=None, **given: self.forward(**given))
    worker = make_worker(tiny, SMALL)
    assert worker.models.branching and not any(one.trunk for one in worker.plan(rewritten(load_model(tiny))))


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(("kind", "settings"), [("gemma3_text", WINDOWED), ("gemma2", WINDOWED), ("gpt2", {})])
def test_windows_caps_and_learned_positions(tmp_path, kind, settings):
    model = load_model(folder := make_model(tmp_path, kind, **settings))
    model.set_attn_implementation("eager")
    batch = rewritten(model)
    assert distance(gradient(folder, batch), reference_gradient(model, batch)) < 1e-4


@pytest.mark.slow
@pytest.mark.extended
def test_pictures_in_the_trunk(on_both, seeing):
    model = load_model(seeing)
    if model.config.model_type.startswith("qwen3_5"):
        pytest.skip("recurrent layers take no trees")
    batch = rewritten(model, (7, 1), (5, IMAGE), (picture(0),))
    for found in on_both(gradient, seeing, batch):
        assert distance(found, reference_gradient(model, batch)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("fails_in", [None, ("forward", 2), ("backward", 1), ("backward", 5)], ids=str)
def test_two_workers_with_unlike_shares_even_if_one_runs_out_of_memory(on_both, tiny, fails_in):
    batch = rewritten(model := load_model(tiny))
    for found in on_both(gradient, tiny, batch, [], fails_in):
        assert distance(found, reference_gradient(model, batch)) < 1e-5


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(
    "extra", [["critic.kind=separate"], ["model.lora_rank=4", "learner.gradient_checkpointing=true"]], ids=str
)
def test_a_critic_and_a_reference(on_both, tiny, monkeypatch, extra):
    monkeypatch.setattr("tests.support.objective.make_batch", lambda model: rewritten(model))
    plain = Plain(tiny, [*EVERYTHING, *extra, SMALL])
    batch = plain.batch()
    for readings, found in on_both(read_and_learn, tiny, plain.settings, plain.chunks(), batch):
        assert flat(readings) == pytest.approx(flat(one.reading for one in batch), abs=1e-4)
        assert distance(found, plain.gradient(batch)) < 1e-5


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("loss", ["gspo", "a user's"])
def test_a_loss_that_spans_passes(on_both, tiny, loss):
    batch, (setting, objective) = rewritten(load_model(tiny), (7, 6, 7, 6)), LOSSES[loss]
    expected, _ = moves_in_float64(tiny, batch, objective)
    for moves, _ in on_both(moves_of_worker, tiny, batch, [setting, SMALL]):
        assert distance(moves, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.extended
def test_bfloat16(on_both, tiny):
    batch = rewritten(model := load_model(tiny))
    for found in on_both(gradient, tiny, batch, ["model.dtype=bfloat16", "algorithm.importance=stale"]):
        assert distance(found, reference_gradient(model, batch)) < 0.03


def test_the_gradients_of_many_branches_add_up_in_bfloat16():
    shared, weight = Trunk(branches=1000), torch.ones(1, 1, 1, 1, requires_grad=True)
    key = weight.bfloat16()
    shared.sharing(0, 0)("layer", key, key.detach())
    shared.backward(0, torch.zeros(()), torch.Tensor.backward)
    for number in range(1, 1001):
        keys, _ = shared.sharing(number, 1)("layer", key.detach(), key.detach())
        shared.backward(number, keys.sum(), torch.Tensor.backward)
    assert weight.grad.item() == 1000
