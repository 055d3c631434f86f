"""Models that take no trees sample with their own cache."""

import pytest

from rollmesh.engines import row_cache
from rollmesh.types import Request
from tests.support.engines import complete, largest_gap, make_engine
from tests.support.models import make_model
from tests.support.vision import load_eager

# Twins, a prompt shorter than a convolution's kernel, and long prompts whose replies end first.
REQUESTS = [
    Request(tuple(range(10, 10 + length)), tokens, 1.0, seed)
    for seed, (length, tokens) in enumerate([(40, 3), (40, 6), (1, 9), (17, 12), (70, 2), (17, 5), (3, 7)])
]
CONVOLVED = {"layer_types": ["conv", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
HYBRID = {**MAMBA, "layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 64}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16}
CHUNKED = {"attention_chunk_size": 8, "no_rope_layers": [1, 0], "num_local_experts": 2, "intermediate_size_mlp": 64}


def engine_and_passes(folder, *settings):
    """The shapes of the engine's passes are noted."""
    engine, passes = make_engine(folder, "engine.name=transformers", *settings), []
    engine._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(tuple(ids[0].shape)))
    return engine, passes


def arriving_in_pairs(engine):
    finished = {}
    for index, request in enumerate(REQUESTS):
        engine.add(str(index), request)
        if index % 2:
            finished |= engine.step()
    while len(finished) < len(REQUESTS):
        finished |= engine.step()
    return [finished[str(index)] for index in range(len(REQUESTS))]


@pytest.fixture(scope="module")
def convolved(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("lfm2"), "lfm2", **CONVOLVED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "joins"),
    [
        ("qwen3_5_text", DELTA, True),
        ("granitemoehybrid", HYBRID, True),
        pytest.param("falcon_h1", {**MAMBA, "mamba_d_ssm": 64}, True, marks=pytest.mark.extended),
        pytest.param("mamba", {}, True, marks=pytest.mark.extended),
        pytest.param("bloom", {}, True, marks=pytest.mark.extended),
        pytest.param("llama4_text", CHUNKED, False, marks=pytest.mark.extended),
    ],
)
def test_each_token_is_read_once_and_gives_the_stock_log_probs(tmp_path, model_type, settings, joins):
    folder = make_model(tmp_path, model_type, **settings)
    engine, passes = engine_and_passes(folder)
    replies = arriving_in_pairs(engine)
    assert largest_gap(load_eager(folder), REQUESTS, replies) < 1e-4
    prompts = sum(len(request.prompt) for request in REQUESTS[1:])  # the first two arrive together
    assert sum(rows * length for rows, length in passes) == prompts + sum(len(reply.ids) - 1 for reply in replies)
    assert (max(rows for rows, _ in passes) > 2) == joins


@pytest.mark.slow
def test_a_cache_that_is_too_small_changes_no_reply(convolved):
    (roomy, wide), (cramped, narrow) = (engine_and_passes(convolved, f"engine.cache_gib={size}") for size in (1, 5e-5))
    assert [one.ids for one in complete(cramped, REQUESTS)] == [one.ids for one in complete(roomy, REQUESTS)]
    assert max(narrow)[0] < max(wide)[0]


@pytest.mark.slow
def test_an_aborted_request_leaves_nothing_to_the_next_with_its_key(convolved):
    engine, _ = engine_and_passes(convolved)
    engine.add("0", REQUESTS[3])
    engine.step()
    engine.abort("0")
    assert largest_gap(load_eager(convolved), REQUESTS[:1], complete(engine, REQUESTS[:1])) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("broken", "uncached"), [("_fitted", False), ("RowCache._put", True)])
def test_a_cache_that_gives_other_log_probs_is_not_used(convolved, monkeypatch, broken, uncached):
    fitted, put = row_cache._fitted, row_cache.RowCache._put
    wrong = (lambda *given: put(*given) * 0) if uncached else (lambda *given: fitted(*given).flip(-2))
    monkeypatch.setattr(f"rollmesh.engines.row_cache.{broken}", wrong)
    engine, _ = engine_and_passes(convolved)
    assert ("uncached" in engine.describe()) == uncached
    assert largest_gap(load_eager(convolved), REQUESTS, arriving_in_pairs(engine)) < 1e-4
