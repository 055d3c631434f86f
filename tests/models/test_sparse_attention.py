"""What reaches torch's attention kernels, as far as CPUs can show it."""

from functools import partial

import pytest
import torch

from rollmesh.models import sparse_attention
from rollmesh.types import Request
from tests.support.engines import complete, largest_gap, make_engine
from tests.support.learning import distance, first_gradient, make_batch, make_worker, reference_gradient
from tests.support.models import load_model, make_model

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128}
KINDS = {"qwen3": GROUPED, "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]}}  # the second takes no trees


@pytest.fixture(scope="module", params=KINDS)
def grouped(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("grouped"), request.param, **KINDS[request.param])


def note_sdpa(monkeypatch, lacks_flash):
    """For each call from now on, the heads of its keys and whether it asks torch to share them."""
    calls, stock = set(), torch.nn.functional.scaled_dot_product_attention

    def noting(query, key, value, **options):
        calls.add((key.shape[1], options.get("enable_gqa", False)))
        return stock(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    monkeypatch.setattr(sparse_attention, "_lacks_flash", lambda *_: lacks_flash)
    return calls


@pytest.mark.parametrize(
    ("device", "dtype", "capability", "lacks"),
    [
        ("cuda", torch.float32, (9, 0), True),
        ("cuda", torch.float16, (7, 5), True),
        ("cuda", torch.bfloat16, (8, 0), False),
        ("cpu", torch.float32, None, False),
    ],
)
def test_flash_needs_half_precision_and_ampere(monkeypatch, device, dtype, capability, lacks):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert sparse_attention._lacks_flash(torch.device(device), dtype) == lacks


def test_with_flash_heads_still_share_their_keys(grouped, monkeypatch):
    calls = note_sdpa(monkeypatch, lacks_flash=False)
    load_model(grouped)(torch.arange(10, 20)[None])
    assert calls == {(2, True)}


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["auto", "flat"])
def test_without_flash_the_learner_repeats_keys_and_has_the_same_gradient(grouped, monkeypatch, packing):
    model = load_model(grouped)
    batch = make_batch(model, members=2)
    expected = reference_gradient(model, batch)
    calls = note_sdpa(monkeypatch, lacks_flash=True)
    worker = make_worker(grouped, "optim.grad_clip=0", f"learner.packing={packing}")
    assert distance(first_gradient(worker, batch), expected) < 1e-4
    assert calls == {(4, False)}


@pytest.mark.slow
def test_without_flash_the_engine_repeats_keys_and_has_the_same_log_probs(grouped, monkeypatch):
    requests = [Request(tuple(range(10, 40 + seed)), 4, 1.0, seed) for seed in range(2)]
    with monkeypatch.context() as patch:
        calls = note_sdpa(patch, lacks_flash=True)
        replies = complete(make_engine(grouped, "engine.name=transformers"), requests)
    assert calls == {(4, False)}
    assert largest_gap(load_model(grouped), requests, replies) < 1e-4


@pytest.mark.slow
def test_flex_may_compile_more_often_than_torch_allows_by_default(monkeypatch):
    graphs, stock = [], partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)

    def as_in_torch_2_11(function, *, fullgraph):
        assert fullgraph
        return stock(function, fullgraph=True)

    monkeypatch.setattr(torch, "compile", as_in_torch_2_11)
    monkeypatch.setattr(sparse_attention, "flex_attention", lambda query, *_, **__: query + 1)
    monkeypatch.setattr(sparse_attention, "_compiled_flex", sparse_attention._compiled_flex.__wrapped__)
    limit = torch.compiler.config.recompile_limit
    for heads in range(1, limit + 3):
        sparse_attention.flex(*3 * [torch.zeros(1, heads, 1, 1)], mask=None)
    assert len(graphs) == limit + 2
    assert torch.compiler.config.recompile_limit == limit
