"""Two workers over gloo, on each backend, against plain torch in one process."""

import math
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from rollmesh.algorithms.imitation import imitated
from rollmesh.config import load_config
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.info import check_models, inspect_model
from rollmesh.store.checkpoints import PARTS
from tests.models.test_tree_attention import SPECIAL
from tests.support.imitation import cross_entropy, gradient_of
from tests.support.learning import (
    distance,
    first_gradient,
    make_batch,
    make_vision_batch,
    make_worker,
    reference_gradient,
    tensors,
)
from tests.support.models import load_model, make_model, reference_logprobs
from tests.support.objective import (
    EVERYTHING,
    LOSSES,
    Plain,
    flat,
    moves_in_float64,
    moves_of_worker,
    read_and_differentiate,
)
from tests.support.vision import load_eager, make_vision_model

pytestmark = pytest.mark.slow

FSDP, ZERO2, ZERO3 = "learner.backend=fsdp", *(f"learner={{backend: deepspeed, zero_stage: {n}}}" for n in (2, 3))
on_each_backend = pytest.mark.parametrize("backend", [FSDP, ZERO2, ZERO3], ids=["fsdp", "zero2", "zero3"])


@pytest.fixture(scope="module", params=["tied", "untied"])
def folder(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=request.param == "tied")


def gradient(folder, batch, settings):
    return first_gradient(make_worker(folder, "optim.grad_clip=0", *settings), batch)


def gradient_in_parts(folder, batch, settings):
    with (
        patch.dict("rollmesh.learner.microbatches.SLICE", cpu=7),
        patch.multiple("rollmesh.models.sparse_attention", BLOCK=16, _KEPT=0),
    ):
        return gradient(folder, batch, settings)


def train(folder, batch, settings, steps, restore=(), offload=False):
    limits = "learner.max_logprob_gap.float32=9", "optim={grad_clip: 0.1, eps: 1e-5, weight_decay: 0.1}"
    worker = make_worker(folder, *settings, *limits)
    for chunk in restore:
        worker.restore(chunk)
    for _ in range(steps):
        if offload:
            worker.offload(away=True)
            worker.offload(away=False)
        metrics = worker.update(batch, lr=1e-3, seed=0)
    return tensors(worker.weights()), [chunk for part in PARTS for chunk in worker.state(part)], metrics


def skip_then_learn(folder, batch, settings):
    worker = make_worker(folder, "optim.grad_clip=0", *settings)
    metrics = worker.update([replace(batch[0], advantage=float("inf")), *batch[1:]], lr=1.0, seed=0)
    return metrics["train/skipped_updates"], first_gradient(worker, batch)


@pytest.mark.parametrize(
    ("shape", "entropy_coef", "setting"),
    [
        ({}, 0.0, "token_budget=4096"),
        ({"still": [0]}, 0.0, "packing=flat"),
        ({"prompt_lengths": (200, 2, 2, 2)}, 0.05, "gradient_checkpointing=true"),
        ({"prompt_lengths": (5,), "members": 1, "turns": 1}, 0.05, "token_budget=4096"),
    ],
    ids=["even", "flat rows", "skewed", "one worker has nothing"],
)
@on_each_backend
def test_two_workers_get_the_gradient_of_one(on_both, folder, backend, shape, entropy_coef, setting):
    model = load_model(folder)
    batch = make_batch(model, **shape)
    settings = [backend, f"algorithm.entropy_coef={entropy_coef}", f"learner.{setting}"]
    for found in on_both(gradient, folder, batch, settings):
        assert distance(found, reference_gradient(model, batch, entropy_coef)) < 1e-5


@on_each_backend
@pytest.mark.parametrize(
    "extra",
    [
        [],
        ["critic.kind=separate", "learner.offload_optimizer=true"],
        ["model.lora_rank=4", "learner.gradient_checkpointing=true"],
        ["model.lora_rank=4", "critic.kind=separate"],
    ],
    ids=["head", "critic, offloaded", "lora, recomputed", "lora, critic"],
)
def test_every_loss_on_uneven_batches_matches_float64(on_both, tiny, backend, extra):
    plain = Plain(tiny, [*EVERYTHING, backend, *extra, "learner.token_budget=100"])
    batch = plain.batch(prompt_lengths=(200, 2, 30, 2))
    for readings, found in on_both(read_and_differentiate, tiny, plain.settings, plain.chunks(), batch):
        assert flat(readings) == pytest.approx(flat(one.reading for one in batch), abs=1e-4)
        assert distance(found, plain.gradient(batch)) < 1e-5


@pytest.mark.parametrize(
    ("loss", "backend"), [*((loss, FSDP) for loss in LOSSES), ("gspo", ZERO2), ("a user's", ZERO2), ("a user's", ZERO3)]
)
def test_each_loss_matches_float64_where_an_episode_lies_on_both_workers(on_both, tiny, loss, backend):
    batch, (setting, objective) = make_batch(load_model(tiny), still=[1]), LOSSES[loss]
    batch = [replace(one, context=(2 + number, *one.context)) for number, one in enumerate(batch)]  # no shared prefix
    model = load_model(tiny).requires_grad_(False)
    batch = [
        replace(one, logprobs=tuple(reference_logprobs(model, one.context, one.sampled, one.temperature).tolist()))
        for one in batch
    ]
    expected, mean_loss = moves_in_float64(tiny, batch, objective)
    for moves, metrics in on_both(moves_of_worker, tiny, batch, [setting, backend, "learner.token_budget=1"]):
        assert distance(moves, expected) < 1e-4
        assert metrics["train/loss"] == pytest.approx(mean_loss, abs=1e-4)


def test_a_loss_that_draws_random_numbers_gets_the_same_ones_on_any_number_of_workers(on_both, tiny):
    batch = make_batch(load_model(tiny), (5,), members=1, turns=1)  # which leaves one worker nothing
    settings = ["algorithm.loss=tests.support.objective:noisy"]
    for found in on_both(gradient, tiny, batch, settings):
        assert distance(found, gradient(tiny, batch, settings)) < 1e-5


@on_each_backend
@pytest.mark.parametrize("rank", [0, 4])
def test_workers_may_recompute_different_numbers_of_slices(on_both, tiny, backend, rank):
    batch, lora = make_batch(load_model(tiny), (40, 3))[:7], f"model.lora_rank={rank}"
    found, _ = on_both(gradient_in_parts, tiny, batch, [backend, lora])
    assert distance(found, gradient(tiny, batch, [lora])) < 1e-5


@on_each_backend
def test_a_gradient_that_is_not_finite_on_one_worker_reaches_no_weights(on_both, tiny, backend):
    model = load_model(tiny)
    batch = make_batch(model)
    for skipped, found in on_both(skip_then_learn, tiny, batch, [backend]):
        assert skipped == 1
        assert distance(found, reference_gradient(model, batch)) < 1e-5


def test_two_workers_get_the_gradient_of_one_over_a_4_bit_base(on_both, tiny):
    batch, settings = make_batch(load_model(tiny)), ["model={lora_rank: 4, quantization: nf4}"]
    settings += ["learner.max_logprob_gap.float32=9"]
    found, _ = on_both(gradient, tiny, batch, settings)
    assert distance(found, gradient(tiny, batch, settings)) < 1e-5


@pytest.mark.parametrize(("backend", "frozen"), [(FSDP, False), (FSDP, True), (ZERO2, True)])
def test_images_on_only_one_worker(on_both, seeing, backend, frozen):
    model = load_model(seeing)
    batch = make_vision_batch(model)[::5]  # one call with an image, and one without
    expected = reference_gradient(model, batch)
    for found in on_both(gradient, seeing, batch, [backend, f"model.freeze_vision={frozen}"]):
        assert (len(found) < len(expected)) == frozen
        assert distance(found, {name: expected[name] for name in found}) < 1e-4


def gradient_on_text(folder, batch, settings):
    config = load_config([], [f"model.path={folder}", "optim.grad_clip=0", *settings])
    worker = LearnerWorker(check_models(config, inspect_model(config.model)), config, torch.device("cpu"))
    return first_gradient(worker, batch)


@pytest.mark.extended
@on_each_backend
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "gemma2", "gpt_oss", "gemma4_text"])
def test_unused_towers_sinks_and_shared_keys_survive_sharding(on_both, tmp_path, kind, backend):
    folder = make_model(tmp_path, kind, **SPECIAL[kind]) if kind in SPECIAL else make_vision_model(tmp_path, kind)
    model = load_eager(folder)
    batch = make_batch(model, (12, 40), members=2)
    expected = {name: value for name, value in reference_gradient(model, batch).items() if value is not None}
    for found in on_both(gradient_on_text, folder, batch, [backend, "learner.gradient_checkpointing=true"]):
        assert distance(found, expected) < 1e-4


@on_each_backend
@pytest.mark.parametrize("rank", [0, 4])
def test_two_workers_get_the_gradient_of_one_for_experts(on_both, tmp_path, backend, rank):
    folder = make_model(tmp_path, "mixtral", num_local_experts=4)
    batch, lora = make_batch(load_model(folder), (12, 3)), f"model.lora_rank={rank}"
    found, _ = on_both(gradient, folder, batch, [backend, lora])
    assert any(".experts." in name and value.any() for name, value in found.items())
    assert distance(found, gradient(folder, batch, [lora])) < 1e-5


def gradients_for_a_sampler_that_is_off(folder, batch, settings):
    """By a factor of 2 for all tokens, which as an importance weight doubles the gradient."""
    settings = [*settings, "learner.max_logprob_gap={float32: 9, bfloat16: 9}"]
    off = [replace(sample, logprobs=tuple(value - math.log(2) for value in sample.logprobs)) for sample in batch]
    return gradient(folder, off, settings), gradient(folder, batch, [*settings, "algorithm.importance=stale"])


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        (["model.dtype=bfloat16"], 2),
        (["model.dtype=bfloat16", "algorithm.importance=stale"], 1),
        (["model.dtype=bfloat16", "algorithm={importance_cap: 1.5, over_cap: clamp}"], 1.5),
        (["model.dtype=float32"], 1),
        (["model.dtype=float32", "algorithm.importance=all"], 2),
    ],
)
def test_in_bfloat16_fresh_tokens_get_capped_importance_weights(on_both, tiny, settings, weight):
    (found, plain), _ = on_both(gradients_for_a_sampler_that_is_off, tiny, make_batch(load_model(tiny)), settings)
    assert distance(found, {name: weight * value for name, value in plain.items()}) < 0.05


@on_each_backend
@pytest.mark.parametrize("rank", [0, 4])
def test_bfloat16_computes_nearly_the_same_gradient_for_float32_weights(on_both, tiny, backend, rank):
    batch, lora = make_batch(load_model(tiny)), f"model.lora_rank={rank}"
    found, _ = on_both(gradient, tiny, batch, [backend, lora, "model.dtype=bfloat16"])
    assert {value.dtype for value in found.values()} == {torch.float32}
    assert 1e-4 < distance(found, gradient(tiny, batch, [lora])) < 0.1


@pytest.mark.parametrize(
    "backend",
    [
        [FSDP],
        [FSDP, "learner.offload_parameters=true"],
        [ZERO2],
        [ZERO2, "learner.offload_optimizer=true"],
        [ZERO3],
        [ZERO3, "learner={offload_optimizer: true, offload_parameters: true}"],
    ],
    ids=["fsdp", "fsdp offloaded", "zero2", "zero2 offloaded", "zero3", "zero3 offloaded"],
)
@pytest.mark.parametrize("models", [[], ["algorithm.name=ppo", "model.lora_rank=4"]], ids=["whole", "lora with a head"])
def test_a_checkpoint_moves_between_worker_counts_and_backends(on_both, tiny, backend, models):
    batch = [replace(one, returns=(1.0,) * len(one.sampled)) for one in make_batch(load_model(tiny))]
    start = tensors(make_worker(tiny, *models).weights())
    unbroken, state, metrics = train(tiny, batch, models, 3)
    (_, from_two, _), _ = on_both(train, tiny, batch, models + backend, 1)
    _, from_one, _ = train(tiny, batch, models, 1, from_two)
    (weights, found, sharded_metrics), _ = on_both(train, tiny, batch, models + backend, 1, from_one, True)
    assert distance(weights, unbroken) < 1e-5 < distance(start, unbroken) / 100
    assert distance(tensors(found), tensors(state)) < 1e-5
    assert sharded_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-6)


def taught_gradient(folder, batch, settings):
    worker = make_worker(folder, "optim.grad_clip=0", *settings)
    return [reading.teacher for reading in worker.forward(batch)], first_gradient(worker, batch)


@on_each_backend
def test_imitation_and_a_teacher_match_one_plain_process(on_both, tiny, tmp_path, backend):
    model, teacher = load_model(tiny), make_model(tmp_path, seed=1)
    played, shown = make_batch(model), imitated([(make_batch(model, (9,), members=1), 0.5)])
    reference_gradient(model, played)
    cross_entropy(model, shown).backward()
    other = load_model(teacher)
    expected = [reference_logprobs(other, one.context, one.sampled, one.temperature) for one in played + shown]
    for taught, found in on_both(taught_gradient, tiny, played + shown, [backend, f"teacher.path={teacher}"]):
        assert [value for own in taught for value in own] == pytest.approx(torch.cat(expected).tolist(), abs=1e-4)
        assert distance(found, gradient_of(model)) < 1e-5
