import json
import re
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoProcessor

from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models import sparse_attention
from rollmesh.models.image_processor import decoded
from rollmesh.models.info import check_models, inspect_model
from rollmesh.rollout.render import Message, Renderer
from rollmesh.types import Sample
from tests.support.learning import (
    distance,
    first_gradient,
    make_batch,
    make_vision_batch,
    make_worker,
    reference_gradient,
    tensors,
)
from tests.support.models import CHATML
from tests.support.vision import IMAGE, load_eager, make_vision_model, picture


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


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of each kind, made when it is first asked for."""
    return cache(lambda kind: make_vision_model(tmp_path_factory.mktemp(kind), kind))


def assert_stock_gradient(folder, *settings):
    model = load_eager(folder)
    batch, worker = make_vision_batch(model), make_worker(folder, "optim.grad_clip=0", *settings)
    assert distance(first_gradient(worker, batch), reference_gradient(model, batch)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_deepstack_features_and_recurrent_layers_give_the_stock_gradient(folders, kind):
    assert_stock_gradient(folders(kind))


@pytest.mark.slow
@pytest.mark.parametrize("masking", ["blocks", "dense"])
def test_an_images_features_see_each_other_across_blocks_but_not_past_the_window(tmp_path, monkeypatch, masking):
    monkeypatch.setattr(sparse_attention, "BLOCK", 8)
    if masking == "dense":
        monkeypatch.setattr("rollmesh.learner.network.choose_masking", lambda *_: masking)
    assert_stock_gradient(make_vision_model(tmp_path, "gemma3", sliding_window=7))


@pytest.mark.slow
def test_an_adapter_learns_from_pictures_as_peft_does(seeing):
    worker = make_worker(seeing, "optim.grad_clip=0", "model={lora_rank: 4, lora_targets: [q_proj, v_proj, o_proj]}")
    torch.manual_seed(0)
    start = {name: value + 0.03 * torch.randn_like(value) for name, value in tensors(worker.state("model")).items()}
    worker.restore({name: value.numpy() for name, value in start.items()})
    layers = sorted({name.partition(".lora_")[0] for name in start})
    model = inject_adapter_in_model(LoraConfig(r=4, lora_alpha=8, target_modules=layers), load_eager(seeing)).eval()
    assert not model.load_state_dict(start, strict=False).unexpected_keys
    batch = make_vision_batch(model)
    expected = reference_gradient(model, batch)
    assert distance(first_gradient(worker, batch), {name: expected[name] for name in start}) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("crops", [False, True])
def test_gemmas_prompt_is_its_processors_to_the_last_newline(folders, crops):
    folder, template = folders("gemma3"), Path(find_spec("trl").origin).parent / "chat_templates/gemma3.jinja"
    options = {"do_pan_and_scan": crops, "pan_and_scan_min_crop_size": 32}
    settings = [f"model.chat_template={template}", "model.stop_tokens=[<|im_end|>]"]
    worker = make_worker(folder, *settings, f"model.processor_kwargs={json.dumps(options)}")
    renderer = Renderer(inspect_model(worker.config.model))
    images = picture(0), picture(1, (150, 60)), picture(2)
    context = renderer.render([Message("system", "Look.\n"), Message("user", "<image><image>a<image>", images=images)])

    parts = [{"type": "image", "image": decoded(image)} for image in images]
    parts.insert(2, {"type": "text", "text": "a"})
    chat = [{"role": "system", "content": [{"type": "text", "text": "Look.\n"}]}, {"role": "user", "content": parts}]
    processor, model = AutoProcessor.from_pretrained(folder), load_eager(folder)
    text = processor.apply_chat_template(chat, chat_template=template.read_text(), add_generation_prompt=True)
    inputs = processor(text=text, images=list(map(decoded, images)), return_tensors="pt", **options)
    keys = worker.models.policy.network.vision.keys(context, images)
    assert [model.config.image_token_id if key >= 2**32 else key for key in keys] == inputs["input_ids"][0].tolist()
    assert renderer.length(context, images) == len(keys)
    sample = Sample(context, (7,), (model(**inputs).logits[0, -1].log_softmax(-1)[7].item(),), 1.0, 1.0, images=images)
    assert worker.update([sample], lr=0.0, seed=0)["train/logprob_gap"] < 1e-5


@pytest.mark.slow
def test_text_alone_leaves_the_tower_without_adams_state_or_decay(folders):
    model, worker = load_eager(folders("gemma3")), make_worker(folders("gemma3"), "optim.weight_decay=0.5")
    worker.update(make_batch(model, (12,)), lr=1e-2, seed=0)
    moved = {name for name, value in tensors(worker.weights()).items() if not value.equal(model.get_parameter(name))}
    language = {name for name, _ in model.named_parameters() if "language_model" in name}
    assert moved == {name.partition("/")[0] for name in tensors(worker.state("optimizer"))} == language


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("reason", ["DeepSpeed", "processor does not load", "template has no place"])
def test_where_pictures_cannot_work_a_language_model_trains_on_text(folders, tmp_path, kind, reason):
    folder = Path(shutil.copytree(folders(kind), tmp_path / "model"))
    if "processor" in reason:
        (folder / "processor_config.json").unlink()
    if "template" in reason:
        (folder / "chat_template.jinja").write_text(CHATML)
    config = load_config([], [f"model.path={folder}"])
    asked = load_config([], ["learner.backend=deepspeed"]) if reason == "DeepSpeed" else config
    model = check_models(asked, inspect_model(config.model))
    renderer, stock = Renderer(model), load_eager(str(folder))
    assert "user\nHello<" in renderer.decode(renderer.render([Message("user", "Hello")]), ())
    with pytest.raises(InputError, match=f"reads only text: .*{reason}"):
        renderer.render([Message("user", "Look.", images=(picture(0),))])
    worker = LearnerWorker(model, config, torch.device("cpu"))
    assert worker.update(make_batch(stock, (12,), members=2), lr=0.0, seed=0)["train/logprob_gap"] < 1e-5
    trained = {name for name, value in worker.models.policy.network.body().items() if value.requires_grad}
    assert trained == {name for name, _ in stock.named_parameters() if re.search("language_model|lm_head", name)}


@pytest.mark.slow
def test_no_recurrent_layer_runs_before_the_learner_has_its_device(folders, monkeypatch):
    monkeypatch.setattr("transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet.forward", None)
    assert make_worker(folders("qwen3_5")).models.policy.network.sliced


@pytest.mark.slow
def test_deepspeed_refuses_to_train_the_tower_of_a_model_that_is_made_for_pictures(folders):
    config = load_config([], [f"model.path={folders('idefics3')}", "learner.backend=deepspeed"])
    with pytest.raises(InputError, match="trains a vision model only with"):
        check_models(config, inspect_model(config.model))
