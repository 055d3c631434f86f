"""Both engines against the stock model, and then under the whole loop."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch
import transformers

from rollmesh.config import load_config
from rollmesh.engines.vllm import VllmEngine
from rollmesh.models.image_processor import decoded
from rollmesh.models.info import inspect_model
from rollmesh.models.weights import to_chunks
from rollmesh.store.export import export_model
from rollmesh.store.folder import find_checkpoint
from rollmesh.types import Completion, Request
from tests.support.engines import complete, largest_gap, make_engine, needs_cpu_vllm, needs_vllm
from tests.support.local import LocalMesh, tiny_run
from tests.support.remote import Child
from tests.support.vision import IMAGE, load_eager, make_vision_model, picture

TEXT = tuple(range(10, 50))
REQUESTS = [
    Request(prompt, 3, 0.8, seed, images=images)
    for seed, (prompt, images) in enumerate(
        [
            ((5, IMAGE, *TEXT), (picture(0),)),
            ((5, IMAGE, *TEXT), (picture(1),)),  # the same ids, which a cache must not confuse
            ((5, IMAGE, *TEXT, IMAGE, 6), (picture(0), picture(2, (150, 60)))),
            ((5, IMAGE, 6, IMAGE, 7), (picture(3, (60, 120)),) * 2),
            (TEXT, ()),
        ]
    )
]


def readable(engine, requests):
    """Replies up to their first token of an image, past which the stock model cannot read."""
    replies = complete(engine, requests)
    ends = [next((at + 1 for at, token in enumerate(one.ids) if token >= IMAGE), None) for one in replies]
    return [Completion(one.ids[:end], one.logprobs[:end]) for one, end in zip(replies, ends, strict=True)]


def gaps_before_and_after_an_update(folder, name):
    engine, model, gaps = make_engine(folder, f"engine.name={name}"), load_eager(folder), []
    for _ in range(2):
        gaps += [largest_gap(model, REQUESTS, readable(engine, REQUESTS))]
        gaps += [largest_gap(model, [request], readable(engine, [request])) for request in REQUESTS[:3]]
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        engine.load(to_chunks(model.named_parameters(), limit=50_000))
    return gaps


@pytest.mark.slow
def test_transformers_sees_what_the_stock_model_sees(seeing):
    assert max(gaps_before_and_after_an_update(seeing, "transformers")) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_a_prompt_that_is_read_in_parts_keeps_its_images_right(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("rollmesh.engines.prefix_cache._PREFILL", 4)
    folder = make_vision_model(tmp_path, kind)
    engine = make_engine(folder, "engine.name=transformers")
    assert largest_gap(load_eager(folder), REQUESTS[2:], readable(engine, REQUESTS[2:])) < 2e-4


@pytest.mark.slow
@pytest.mark.extended
@needs_vllm
@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_vllm_sees_what_the_stock_model_sees(tmp_path, kind):
    folder = make_vision_model(tmp_path, kind)
    with Child() as child:
        assert max(child.submit(gaps_before_and_after_an_update, folder, "vllm").result()) < 2e-4


def gaps_to_the_right_and_to_other_pictures(folder):
    engine, model = make_engine(folder, "engine.name=vllm", "model.dtype=bfloat16"), load_eager(folder)
    requests = [Request((5, IMAGE, 6), 3, 1.0, seed, images=(picture(seed, (150, 60)),)) for seed in range(4)]
    replies, others = readable(engine, requests), [replace(one, images=(picture(9, (150, 60)),)) for one in requests]
    return largest_gap(model, requests, replies), largest_gap(model, others, replies)


@pytest.mark.slow
@pytest.mark.extended
@needs_vllm
def test_vllm_sees_with_recurrent_layers_which_need_bfloat16(tmp_path):
    folder = make_vision_model(tmp_path, "qwen3_5")
    with Child() as child:
        right, other = child.submit(gaps_to_the_right_and_to_other_pictures, folder).result()
    assert right < 0.1 < other / 5


def gaps_to_gemma_and_to_gemma_with_causal_images(folder):
    one, two, three = (
        transformers.AutoTokenizer.from_pretrained(folder).encode("\n" * count)[0] for count in (1, 2, 3)
    )
    prompts = [(5, three, IMAGE, IMAGE, 6), (one, two, 5, IMAGE, one, 6, two, IMAGE, 7)]
    requests = [Request(prompt, 3, 1.0, 0, images=(picture(0), picture(1))) for prompt in prompts]
    config, model = load_config([], [f"model.path={folder}", "engine.cache_gib=0.05"]), load_eager(folder)
    replies = readable(VllmEngine(config.engine, inspect_model(config.model), torch.device("cpu")), requests)
    stock = largest_gap(model, requests, replies)
    model.register_forward_pre_hook(lambda _, args, given: (args, given | {"token_type_ids": None}), with_kwargs=True)
    return stock, largest_gap(model, requests, replies)


@pytest.mark.slow
@pytest.mark.extended
@needs_cpu_vllm
def test_vllm_gets_gemmas_newlines_but_on_cpus_still_reads_its_images_causally(tmp_path):
    folder = make_vision_model(tmp_path, "gemma3")
    with Child() as child:
        stock, causal = child.submit(gaps_to_gemma_and_to_gemma_with_causal_images, folder).result()
    assert causal < 2e-4 < stock


@pytest.mark.slow
def test_a_frozen_towers_features_outlive_every_load_but_the_first(seeing):
    engine, model = make_engine(seeing, "engine.name=transformers", "model.freeze_vision=true"), load_eager(seeing)
    complete(engine, REQUESTS)
    for parameter in model.parameters():
        parameter.data *= 1.2
    for cached in (0, 4):
        engine.load(to_chunks(model.named_parameters()))
        assert len(engine._vision._features) == cached
        assert largest_gap(model, REQUESTS, readable(engine, REQUESTS)) < 2e-4


@pytest.mark.slow
def test_gigpo_trains_from_pictures_that_are_stored_once(seeing, tmp_path):
    task = "tasks.parity={env: tests.support.plugins:Slides, max_turns: 3, images: {keep: 2, max_side: 80}}"
    # Hot, so that the image token itself is sampled now and then.
    settings = [task, "algorithm.name=gigpo", "run.steps=2", "eval.every=0", "rollout={max_tokens: 24, temperature: 2}"]
    mesh = LocalMesh(load_config([], [*tiny_run(seeing, tmp_path), *settings]))
    assert max(row["train/logprob_gap"] for row in asyncio.run(mesh.train())) < 1e-4
    assert any(IMAGE in sample.sampled[:-1] for batch in mesh.learner.batches for sample in batch)

    episode = json.loads((tmp_path / "run/episodes/train-000002.jsonl").read_text().splitlines()[0])
    shown = [*episode["images"], *(name for turn in episode["turns"] for name in turn["images"])]
    assert [call["images"] for call in episode["calls"]] == [shown[:1], shown[:2], shown[1:3]]
    assert sorted(path.stem for path in (tmp_path / "run/images").iterdir()) == sorted(shown)

    export_model(find_checkpoint(tmp_path / "run", print), tmp_path / "out")
    exported = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    ids = exported(text=[exported.image_token], images=[decoded(picture(0))])["input_ids"][0]
    assert len(ids) == mesh.renderer.length((IMAGE,), [picture(0)])
    assert not load_eager(tmp_path / "out").lm_head.weight.equal(load_eager(seeing).lm_head.weight)
