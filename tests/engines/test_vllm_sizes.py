"""The batches and pictures for which vLLM sets memory aside."""

from dataclasses import replace

import pytest

from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.engines import create_engine
from rollmesh.engines.vllm import set_variables
from rollmesh.engines.vllm_images import bounded_processor_kwargs
from rollmesh.models.image_processor import Processor
from rollmesh.models.info import inspect_model
from rollmesh.types import Request
from tests.support.engines import complete, largest_gap, needs_cpu_vllm
from tests.support.local import CPU
from tests.support.remote import Child
from tests.support.vision import IMAGE, load_eager, make_vision_model, picture

ROOMY = "model.processor_kwargs={size: {shortest_edge: 3136, longest_edge: 12845056}}"  # as published


@pytest.mark.parametrize(
    ("trained", "evaluated", "bounds"),
    [
        ("{max_side: 500, keep: 3}", "{max_side: 900, keep: 2}", (900, 3)),
        ("{max_side: 500, keep: 3}", "{keep: 2}", (None, 3)),
        ("{max_side: 50}", "{max_side: 60, keep: 2}", (128, None)),  # the picture that starts a run is larger
    ],
)
def test_the_bounds_hold_for_every_task_that_is_played(trained, evaluated, bounds):
    tasks = [f"tasks.{name}={{env: maze, images: {images}}}" for name, images in (("a", trained), ("b", evaluated))]
    config = load_config(["dry_run"], [*tasks, "data={train: [{task: a}], eval: [{task: b}]}", "eval.every=1"])
    model = run_preflight(config, training=True).model
    assert (model.max_image_side, model.max_images) == bounds


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2_5_vl", ROOMY),
        ("qwen2_5_vl", "model.processor_kwargs={min_pixels: 3136, max_pixels: 20000}"),
        ("qwen2_5_vl", "model.processor_kwargs={min_pixels: 200000, max_pixels: 900000}"),
        ("qwen3_vl", "model.processor_kwargs={}"),
        ("idefics3", "model.processor_kwargs={}"),
    ],
)
def test_the_bound_changes_no_picture_within_it(tmp_path, kind, settings):
    folder = make_vision_model(tmp_path, kind)
    model = replace(inspect_model(load_config([], [f"model.path={folder}", settings]).model), max_image_side=300)
    own, bounded = Processor(model), Processor(replace(model, processor_kwargs=bounded_processor_kwargs(model)))
    for size in (300, 300), (300, 170), (31, 300), (20, 20):
        assert bounded.expansion(size)[0] == own.expansion(size)[0]


def start(folder, side, *settings):
    """The tokens of the picture that is profiled, the most pictures, the most sequences, and the gap of a reply."""
    config = load_config([], [f"model.path={folder}", "engine={name: vllm, cache_gib: 0.05}", ROOMY, *settings])
    model = replace(inspect_model(config.model), max_image_side=side, max_images=2)
    engine = create_engine(config.engine, model, gpu=False)
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget

    budget = MultiModalBudget(engine._engine.vllm_config, MULTIMODAL_REGISTRY)
    requests = [Request((5, IMAGE, 6, IMAGE, 7), 1, 1.0, 0, images=(picture(0), picture(1, (80, 60))))]
    gap = largest_gap(load_eager(folder), requests, complete(engine, requests))
    engine.close()
    return budget.mm_max_toks_per_item["image"], budget.mm_limits["image"], budget.max_num_reqs, gap


def start_on_a_large_card(*arguments):
    set_variables(CPU)
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    server = UsageContext.OPENAI_API_SERVER
    EngineArgs.get_batch_defaults = lambda *_: ({server: 1024}, {server: 200})
    return start(*arguments)


@pytest.mark.slow
@pytest.mark.extended
@needs_cpu_vllm
@pytest.mark.parametrize(("kind", "unit"), [("qwen2_5_vl", 28), ("qwen3_vl", 32)])
def test_vllm_sizes_itself_as_a_server_for_the_runs_pictures_unless_the_user_says_otherwise(tmp_path, kind, unit):
    folder = make_vision_model(tmp_path, kind)
    own = "engine.vllm={max_num_seqs: 7, limit_mm_per_prompt: {image: 5, video: 0}}"
    with Child() as child:
        *sizes, gap = child.submit(start_on_a_large_card, folder, 10 * unit - 3).result()
        assert sizes == [100, 2, 200] and gap < 2e-4
        *sizes, _ = child.submit(start_on_a_large_card, folder, None, own).result()
        assert sizes[0] > 10_000 and sizes[1:] == [5, 7]


@pytest.mark.slow
@pytest.mark.extended
@needs_cpu_vllm
def test_a_recurrent_model_is_not_asked_for_more_states_than_a_small_cache_holds(tmp_path):
    folder = make_vision_model(tmp_path, "qwen3_5")
    with Child() as child:
        assert child.submit(start_on_a_large_card, folder, 100, "model.dtype=bfloat16").result()[2] == 128
