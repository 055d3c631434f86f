"""A vision tower is gathered only while it runs. `test_sharding.py` has the gradient where one worker has no image."""

from dataclasses import replace
from unittest.mock import patch

import pytest
from torch.distributed.tensor import DTensor

from rollmesh.learner import lockstep
from rollmesh.models.tower import tower_names
from tests.learner.test_out_of_memory import sabotage
from tests.support.learning import (
    distance,
    first_gradient,
    make_batch,
    make_vision_batch,
    make_worker,
    reference_gradient,
    tensors,
)
from tests.support.models import load_model
from tests.support.remote import Child, join_group

pytestmark = pytest.mark.slow


def gathering(folder, batch, frozen):
    """How many of the tower's tensors are whole while a block runs, and how often the tower is gathered."""
    worker = make_worker(folder, f"model.freeze_vision={frozen}")
    model, whole = worker.models.policy.network.model, []
    names = tower_names(model)
    size = sum(model.get_parameter(name).numel() for name in names)

    def count(*_):
        whole.append(sum(not isinstance(model.get_parameter(name), DTensor) for name in names))

    def watch(module, inputs, output):
        count()
        output.register_hook(count)

    model.get_decoder().layers[0].input_layernorm.register_forward_hook(watch)
    with patch.object(lockstep, "all_gather", wraps=lockstep.all_gather) as gather:
        worker.update(batch, lr=0.0, seed=0)
    return whole, sum(call.args[0].numel() == size for call in gather.call_args_list)


@pytest.mark.parametrize(("images", "frozen", "gathers"), [(True, False, 2), (True, True, 1), (False, False, 0)])
def test_the_tower_is_gathered_only_for_its_own_passes(on_both, seeing, images, frozen, gathers):
    model = load_model(seeing)
    batch = make_vision_batch(model)[::5] if images else make_batch(model, (12,), members=2, turns=1)
    assert on_both(gathering, seeing, batch, frozen) == 2 * [([0, 0], gathers)]


def after_steps(folder, batches, settings):
    worker = make_worker(folder, "optim.eps=1e-2", "learner.max_logprob_gap={float32: 9, bfloat16: 9}", *settings)
    for batch in batches:
        worker.offload(away=True)
        worker.offload(away=False)
        readings = worker.forward(batch)
        worker.update([replace(one, reading=found) for one, found in zip(batch, readings, strict=True)], 1e-2, seed=0)
    return {name: value for name, value in tensors(worker.state("optimizer")).items() if name.endswith("/exp_avg")}


@pytest.mark.parametrize(
    ("setting", "limit"),
    [("model.freeze_vision=false", 1e-4), ("model.freeze_vision=true", 1e-4), ("model.dtype=bfloat16", 0.1)],
)
def test_images_that_come_and_go_over_passes_and_steps(on_both, seeing, tmp_path, setting, limit):
    model = load_model(seeing)
    batches = [make_vision_batch(model), make_batch(model, (12,), members=2), make_vision_batch(model)[::5]]
    settings = ["learner={token_budget: 1, gradient_checkpointing: true}", "algorithm.minibatches=2", "kl.coef=0.1"]
    settings += ["algorithm.importance=stale"]  # in either precision
    if "dtype" in setting and "moe" in model.config.model_type:  # with experts, a lone worker too is far from float32
        with Child() as lone:
            lone.submit(join_group, tmp_path / "store", 0, 1).result()
            expected = lone.submit(after_steps, seeing, batches, [*settings, setting]).result()
    else:
        expected = after_steps(seeing, batches, settings if "dtype" in setting else [*settings, setting])
    for found in on_both(after_steps, seeing, batches, [*settings, setting]):
        assert distance(found, expected) < limit


def gradient_after_a_failure_in_the_tower(folder, batch, where):
    """It strikes whichever worker has an image."""
    worker = make_worker(folder, "optim.grad_clip=0", "learner.token_budget=4096")
    network = worker.models.policy.network
    sabotage(network.model.get_submodule(tower_names(network.model)[-1].rpartition(".")[0]), where, 1)
    return first_gradient(worker, batch), worker.budget.tokens


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_in_the_tower(on_both, seeing, where):
    model = load_model(seeing)
    if model.config.model_type.startswith("qwen3_5"):
        pytest.skip("recurrent layers get one call a pass, which no budget can split")
    batch = [*make_vision_batch(model)[:5], *make_batch(model, (12, 20, 9), members=3)]
    for found, budget in on_both(gradient_after_a_failure_in_the_tower, seeing, batch, where):
        assert budget < 4096
        assert distance(found, reference_gradient(model, batch)) < 1e-4
