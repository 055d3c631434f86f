"""Trees and the prefix cache against eager attention, for models whose attention or positions have special cases."""

import pytest
import torch

from rollmesh.config import load_config
from rollmesh.models import sparse_attention
from rollmesh.models.info import inspect_model
from rollmesh.models.tree_attention import keep_scores_exact
from rollmesh.types import Request
from tests.support.engines import complete, largest_gap, make_engine
from tests.support.learning import distance, first_gradient, make_batch, make_worker, reference_gradient
from tests.support.models import make_model
from tests.support.vision import load_eager

WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "num_key_value_heads": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
SPECIAL = {
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {**WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "gemma4_text": {
        **WINDOWED,
        "num_hidden_layers": 4,
        "layer_types": 2 * WINDOWED["layer_types"],
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 320,
    },
    "olmo3": {
        **WINDOWED,
        "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}},
    },
    "smollm3": {"no_rope_layers": [1, 0]},
}
KINDS = [*list(SPECIAL)[:2], *(pytest.param(kind, marks=pytest.mark.extended) for kind in list(SPECIAL)[2:])]
REQUESTS = [Request(tuple(range(10 + seed % 2, 40 + seed)), 6, 1.0, seed) for seed in range(4)]


@pytest.fixture(scope="module", params=KINDS)
def special(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("special"), request.param, **SPECIAL[request.param])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sparse_attention, "BLOCK", 16)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["packing=tree", "packing=flat", "gradient_checkpointing=true"])
def test_the_learner_has_the_eager_gradient(special, setting):
    model, worker = load_eager(special), make_worker(special, "optim.grad_clip=0", f"learner.{setting}")
    batch = make_batch(model, (3, 40), members=2)
    found, expected = first_gradient(worker, batch), reference_gradient(model, batch)
    assert worker.models.policy.network.masking == "blocks"
    assert max(distance({name: found[name]}, {name: value}) for name, value in expected.items()) < 1e-3
    assert distance(found, expected) < 1e-4


@pytest.mark.slow
def test_the_engine_has_the_eager_log_probs(special):
    engine = make_engine(special, "engine.name=transformers")
    assert engine._trees
    assert largest_gap(load_eager(special), REQUESTS, complete(engine, REQUESTS)) < 1e-4


@pytest.mark.slow
@torch.no_grad()
def test_a_cap_holds_with_the_models_own_cache(tmp_path):
    model, ids = load_eager(make_model(tmp_path, "gemma2", **SPECIAL["gemma2"])), torch.arange(10, 50)[None]
    expected, cache, found = model(ids).logits, None, []
    assert keep_scores_exact(model)
    for part in ids.split([20, 1, 19], 1):
        output = model(part, past_key_values=cache)
        cache = output.past_key_values
        found.append(output.logits)
    torch.testing.assert_close(torch.cat(found, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 48}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 48}),
    ],
)
@torch.no_grad()
def test_the_context_ends_where_later_tokens_would_change_earlier_log_probs(tmp_path, model_type, settings):
    folder = make_model(tmp_path, model_type, **settings)
    context = inspect_model(load_config([], [f"model.path={folder}", "model.max_context=100"]).model).context
    model = load_eager(folder)
    short, longest, beyond = (model(torch.arange(length)[None]).logits[0, :20] for length in (20, context, context + 1))
    assert (longest - short).abs().max() < 1e-4 < (beyond - short).abs().max()
