import pytest

from rollmesh.types import Request
from tests.support.engines import complete, largest_gap, make_engine
from tests.support.models import load_model, make_model

REQUESTS = [Request(tuple(range(10 + seed % 3, 60 + seed)), 8, 1.0, seed) for seed in range(12)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"num_key_value_heads": 1}),
        ("gpt2", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_other_architectures(tmp_path, model_type, settings):
    folder = make_model(tmp_path, model_type, **settings)
    engine = make_engine(folder, "engine.name=transformers")
    assert largest_gap(load_model(folder), REQUESTS, complete(engine, REQUESTS)) < 1e-4


@pytest.mark.slow
def test_a_cache_that_is_too_small_changes_no_reply(tiny):
    roomy, cramped = (make_engine(tiny, "engine.name=transformers", f"engine.cache_gib={size}") for size in (1, 2e-4))
    assert [one.ids for one in complete(cramped, REQUESTS)] == [one.ids for one in complete(roomy, REQUESTS)]
    assert cramped._cache.size < roomy._cache.size


def test_a_long_prompt_is_read_in_parts(tiny, monkeypatch):
    monkeypatch.setattr("rollmesh.engines.prefix_cache._PREFILL", 16)
    engine, lengths = make_engine(tiny, "engine.name=transformers"), []
    engine._model.lm_head.register_forward_pre_hook(lambda *_: lengths.append(len(engine._cache._writing)))
    assert largest_gap(load_model(tiny), REQUESTS[:1], complete(engine, REQUESTS[:1])) < 1e-4
    assert lengths[:4] == [16, 16, 16, 2]
