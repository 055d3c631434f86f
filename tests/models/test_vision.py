import re

import pytest

from rollmesh.types import Sample
from tests.support.learning import distance, first_gradient, make_vision_batch, make_worker, reference_gradient, tensors
from tests.support.vision import IMAGE, load_eager, picture


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["token_budget=4096", "token_budget=70", "packing=flat", "gradient_checkpointing=true"]
)
def test_trees_with_images_give_the_stock_models_gradient(seeing, setting):
    model = load_eager(seeing)
    batch, worker = make_vision_batch(model), make_worker(seeing, "optim.grad_clip=0", f"learner.{setting}")
    found, expected = first_gradient(worker, batch), reference_gradient(model, batch)
    assert worker.models.branching == (setting != "packing=flat" and "qwen3_5" not in model.config.model_type)
    assert distance(found, expected) < 1e-4
    tower = [name for name in expected if "vis" in name]
    assert distance({name: found[name] for name in tower}, {name: expected[name] for name in tower}) < 1e-4


@pytest.mark.slow
def test_an_image_is_shared_only_with_an_equal_one(seeing):
    worker = make_worker(seeing)
    one = worker.models.policy.network.vision.keys((5, IMAGE, 6), [picture(0)])

    def nodes(*seeds):
        contexts = [worker.models.policy.network.vision.keys((5, IMAGE, 6), [picture(seed)]) for seed in seeds]
        return sum(len(done.tree) for done in worker.plan([Sample(keys, (7,), (0.0,), 1.0, 1.0) for keys in contexts]))

    assert nodes(0, 0, 0) == len(one)
    shared = min(place for place, key in enumerate(one) if key >= 2**32) if worker.models.branching else 0
    assert nodes(0, 1) == 2 * len(one) - shared


@pytest.mark.slow
def test_a_frozen_tower_stays_as_it_is_and_encodes_an_image_once(seeing, monkeypatch):
    model = load_eager(seeing)
    worker, batch = make_worker(seeing, "model.freeze_vision=true", "algorithm.epochs=2"), make_vision_batch(model)
    encoded, encode = [], worker.models.policy.network.model.model.get_image_features
    monkeypatch.setattr(
        worker.models.policy.network.model.model,
        "get_image_features",
        lambda **inputs: encoded.append(1) or encode(**inputs),
    )
    worker.update(batch, lr=1e-2, seed=0)
    moved = {name for name, value in tensors(worker.weights()).items() if not value.equal(model.get_parameter(name))}
    assert moved == {name for name, _ in model.named_parameters() if not re.search("vis|connector|projector", name)}
    assert len(encoded) == len({image for sample in batch for image in sample.images})
