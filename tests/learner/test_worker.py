from dataclasses import replace

import pytest
import torch

from rollmesh.errors import Disagreement, InputError
from rollmesh.learner.microbatches import split_minibatches
from rollmesh.models import cpu_kernels
from tests.support.learning import (
    distance,
    first_gradient,
    make_batch,
    make_worker,
    reference_backward,
    reference_gradient,
    tensors,
)
from tests.support.models import load_model, make_model

UNCLIPPED = "optim.grad_clip=0"
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.slow
@pytest.mark.parametrize("entropy_coef", [0.0, 0.05])
@pytest.mark.parametrize(
    "setting", ["token_budget=4096", "token_budget=60", "token_budget=1", "packing=flat", "gradient_checkpointing=true"]
)
def test_the_gradient_does_not_depend_on_the_layout(tiny, setting, entropy_coef):
    model = load_model(tiny)
    batch = make_batch(model, still=[1])
    worker = make_worker(tiny, UNCLIPPED, f"learner.{setting}", f"algorithm.entropy_coef={entropy_coef}")
    assert distance(first_gradient(worker, batch), reference_gradient(model, batch, entropy_coef)) < 1e-5


@pytest.mark.parametrize("entropy_coef", [0.0, 0.05])
def test_the_gradient_does_not_depend_on_the_slices_that_logits_are_scored_in(tiny, monkeypatch, entropy_coef):
    monkeypatch.setattr("rollmesh.learner.microbatches.SLICE", {"cpu": 7})
    model, worker = load_model(tiny), make_worker(tiny, UNCLIPPED, f"algorithm.entropy_coef={entropy_coef}")
    batch = make_batch(model, still=[1])
    assert distance(first_gradient(worker, batch), reference_gradient(model, batch, entropy_coef)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("onednn", "avx512"), [(False, False), (True, False), (True, True)])
def test_the_gradient_does_not_depend_on_the_kernel(tiny, monkeypatch, onednn, avx512):
    monkeypatch.setattr(cpu_kernels, "_has_avx512", lambda: avx512)
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: onednn and torch.backends.mkldnn.is_available())
    model = load_model(tiny)
    batch = make_batch(model)
    assert distance(first_gradient(make_worker(tiny, UNCLIPPED), batch), reference_gradient(model, batch)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "trees"),
    [
        ("qwen3", {"tie_word_embeddings": False}, True),
        ("mistral", {"sliding_window": 5}, True),
        ("gemma3_text", WINDOWED, True),
        ("gpt2", {}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_packed_equals_flat_or_packing_is_refused(tmp_path, model_type, settings, trees):
    folder = make_model(tmp_path, model_type, **settings)
    model, worker = load_model(folder), make_worker(folder, UNCLIPPED)
    batch = make_batch(model)
    assert worker.models.branching == trees
    assert distance(first_gradient(worker, batch), reference_gradient(model, batch)) < 1e-4
    if not trees:
        with pytest.raises(InputError, match=r"learner\.packing"):
            make_worker(folder, "learner.packing=tree")


def test_the_start_up_check_finds_a_model_that_ignores_the_mask(tiny, monkeypatch):
    monkeypatch.setattr("rollmesh.models.tree_attention._by_layer_type", lambda *_: None)
    assert not make_worker(tiny).models.branching


def test_epochs_and_minibatches_match_plain_adamw(tiny):
    model = load_model(tiny)
    batch, start = make_batch(model, still=[2]), {name: p.detach().clone() for name, p in model.named_parameters()}
    settings = ["algorithm.epochs=2", "algorithm.minibatches=3", "algorithm.clip_high=0.3", "optim.weight_decay=0.1"]
    worker = make_worker(tiny, *settings, "optim.grad_clip=0.5", "optim.eps=1e-5")
    metrics = worker.update(batch, lr=1e-3, seed=7)

    optimizer, norms = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5, weight_decay=0.1), []
    for part in split_minibatches(batch, 3, seed=7) * 2:
        reference_backward(model, part, high=0.3)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    moved = {name: value - start[name] for name, value in tensors(worker.state("model")).items()}
    assert distance(moved, {name: p.detach() - start[name] for name, p in model.named_parameters()}) < 1e-3
    assert metrics["train/grad_norm"] == pytest.approx(sum(norms) / 6, rel=1e-3)
    assert metrics["train/clip_fraction"] > 0 and max(norms) > 0.5
    assert metrics["train/logprob_gap"] < 1e-5  # taken before the first of the six optimizer steps


def test_minibatches_hold_every_call_once_and_keep_episodes_whole(tiny):
    batch = make_batch(load_model(tiny))
    for count, sizes in [(1, [18]), (2, [10, 8]), (9, [2] * 9), (50, [2] * 9)]:
        parts = split_minibatches(batch, count, seed=0)
        assert [len(part) for part in parts] == sizes
        assert sorted(id(sample) for part in parts for sample in part) == sorted(map(id, batch))


@pytest.mark.parametrize("still", [(), (0, 1, 2)])
@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_a_gap_stops_the_update_before_any_step(tiny, still, error):
    worker = make_worker(tiny, "algorithm.minibatches=2")
    batch = make_batch(load_model(tiny), still=still)
    off = [replace(sample, logprobs=tuple(value + error for value in sample.logprobs)) for sample in batch]
    with pytest.raises(Disagreement, match=f"by {error} a token"):
        worker.update(off, lr=1.0, seed=0)
    assert distance(tensors(worker.state("model")), dict(load_model(tiny).named_parameters())) == 0


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny):
    model, worker = load_model(tiny), make_worker(tiny, UNCLIPPED)
    batch = make_batch(model)
    metrics = worker.update([replace(batch[0], advantage=float("inf")), *batch[1:]], lr=1.0, seed=0)
    assert metrics["train/skipped_updates"] == 1
    assert distance(first_gradient(worker, batch), reference_gradient(model, batch)) < 1e-5


def test_tokens_that_the_model_rules_out_leave_the_gradient_finite(tiny):
    model, worker = load_model(tiny), make_worker(tiny, UNCLIPPED, "algorithm.entropy_coef=0.05")
    for one, floor in ((model, -1e30), (worker.models.policy.network.model, -torch.inf)):
        del one.lm_head.bias
        one.lm_head.register_buffer("bias", torch.zeros(one.config.vocab_size).index_fill(0, torch.tensor(9), floor))
    batch = make_batch(model)
    assert distance(first_gradient(worker, batch), reference_gradient(model, batch, 0.05)) < 1e-5


def test_another_models_checkpoint_is_refused(tiny, tmp_path):
    (chunk,) = make_worker(make_model(tmp_path, intermediate_size=96)).state("model")
    with pytest.raises(InputError, match="another model"):
        make_worker(tiny).restore(chunk)
