"""Two FSDP workers over gloo, against plain torch in one process."""

import pytest
import torch

from tests.support.learning import (
    distance,
    first_gradient,
    make_batch,
    make_vision_batch,
    make_worker,
    reference_gradient,
    tensors,
)
from tests.support.models import load_model, make_model
from tests.support.remote import Child, join_group

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    store = tmp_path_factory.mktemp("group") / "store"
    with Child() as first, Child() as second:

        def run(function, *args):
            return [future.result() for future in [child.submit(function, *args) for child in (first, second)]]

        for future in [child.submit(join_group, store, rank) for rank, child in enumerate((first, second))]:
            future.result()
        yield run


@pytest.fixture(scope="module", params=["tied", "untied"])
def folder(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=request.param == "tied")


def gradient(folder, batch, settings):
    return first_gradient(make_worker(folder, "optim.grad_clip=0", *settings), batch)


def train(folder, batch, steps, restore=(), offload=False):
    worker = make_worker(folder, "learner.max_logprob_gap.float32=9", "optim.grad_clip=0.1", "optim.eps=1e-5")
    for chunk in restore:
        worker.restore(chunk)
    for _ in range(steps):
        if offload:
            worker.offload(away=True)
            worker.offload(away=False)
        metrics = worker.update(batch, lr=1e-3, seed=0)
    return tensors(worker.weights()), [*worker.state("model"), *worker.state("optimizer")], metrics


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
def test_two_workers_get_the_gradient_of_one(on_both, folder, shape, entropy_coef, setting):
    model = load_model(folder)
    batch = make_batch(model, **shape)
    for found in on_both(gradient, folder, batch, [f"algorithm.entropy_coef={entropy_coef}", f"learner.{setting}"]):
        assert distance(found, reference_gradient(model, batch, entropy_coef)) < 1e-5


@pytest.mark.parametrize("frozen", [False, True])
def test_images_on_only_one_worker(on_both, seeing, frozen):
    model = load_model(seeing)
    batch = make_vision_batch(model)[::5]  # one call with an image, and one without
    expected = reference_gradient(model, batch)
    for found in on_both(gradient, seeing, batch, [f"model.freeze_vision={frozen}"]):
        assert (len(found) < len(expected)) == frozen
        assert distance(found, {name: expected[name] for name in found}) < 1e-4


def test_bfloat16_computes_nearly_the_same_gradient_for_float32_weights(on_both, tiny):
    model = load_model(tiny)
    batch = make_batch(model)
    found, _ = on_both(gradient, tiny, batch, ["model.dtype=bfloat16"])
    assert {value.dtype for value in found.values()} == {torch.float32}
    assert 1e-4 < distance(found, reference_gradient(model, batch)) < 0.1


def test_a_checkpoint_moves_between_worker_counts(on_both, folder):
    batch = make_batch(load_model(folder))
    unbroken, _, metrics = train(folder, batch, 3)
    (_, from_two, _), _ = on_both(train, folder, batch, 1)
    _, from_one, _ = train(folder, batch, 1, from_two)
    (weights, _, sharded_metrics), _ = on_both(train, folder, batch, 1, from_one, True)
    assert distance(weights, unbroken) < 1e-5 < distance(dict(load_model(folder).named_parameters()), unbroken) / 100
    assert sharded_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-6)
