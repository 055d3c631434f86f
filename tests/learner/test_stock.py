"""The comparison with the stock model at the start of a run."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollmesh.config import load_config
from rollmesh.driver.agreement import trial_requests
from rollmesh.errors import Disagreement
from rollmesh.learner import stock
from rollmesh.models import tree_attention
from rollmesh.models.info import inspect_model
from rollmesh.types import Sample
from tests.support.learning import make_worker
from tests.support.models import make_model, reference_logprobs

pytestmark = pytest.mark.slow
WINDOW = 100


def info_of(folder, *settings):
    return inspect_model(load_config([], [f"model.path={folder}", *settings]).model)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    settings = {"sliding_window": WINDOW, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 1.0}
    return make_model(tmp_path_factory.mktemp("gemma"), "gemma2", **settings)


@torch.no_grad()
def trial(folder, attention="eager", **changes):
    """As a sampler would answer that computes the model with these changes."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention, **changes)
    reply, requests = tuple(range(40, 56)), trial_requests(info_of(folder), 0)
    return [
        Sample(one.prompt, reply, tuple(reference_logprobs(model, one.prompt, reply).tolist()), 1.0, 0.0, probe=True)
        for one in requests
    ]


def test_the_trial_goes_past_a_window_that_the_run_can_reach(windowed):
    def lengths(*settings):
        return [len(one.prompt) + one.max_tokens for one in trial_requests(info_of(windowed, *settings), 0)]

    assert lengths() == [WINDOW + 56, 40]
    assert lengths("model.max_context=120") == [120, 40]
    assert lengths("model.max_context=90") == [56, 40]
    assert lengths("model.max_context=2") == [2, 2]


def test_a_right_sampler_and_learner_pass_and_the_learner_is_left_as_it_was(windowed, monkeypatch):
    monkeypatch.setattr(stock, "_QUERIES", 50)
    worker = make_worker(windowed, "learner.max_logprob_gap.float32=1e-5")
    network = worker.models.policy.network
    before = network.masking, network.model.config._attn_implementation
    worker.compare_with_stock(trial(windowed))
    assert (network.masking, network.model.config._attn_implementation) == before


@pytest.mark.parametrize("changes", [{"sliding_window": 512}, {"attention": "sdpa"}], ids=["no window", "no cap"])
def test_a_sampler_that_skips_a_special_case_is_refused(windowed, changes):
    with pytest.raises(Disagreement, match=r"the sampler does not compute .* up to 140 tokens"):
        make_worker(windowed).compare_with_stock(trial(windowed, **changes))


def test_a_learner_whose_trees_lose_the_window_is_refused(windowed, monkeypatch):
    monkeypatch.setattr(tree_attention, "_windows", lambda _: {"sliding_attention": None, "full_attention": None})
    with pytest.raises(Disagreement, match="the learner does not compute"):
        make_worker(windowed).compare_with_stock(trial(windowed))


def test_log_probs_that_are_not_numbers_are_refused(windowed):
    samples = [replace(sample, logprobs=(float("nan"),) * 16) for sample in trial(windowed)]
    with pytest.raises(Disagreement, match="by nan a token"):
        make_worker(windowed).compare_with_stock(samples)


@torch.no_grad()
def test_large_keys_like_qwen2s_do_not_spoil_the_reference_in_bfloat16(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(make_model(tmp_path, "qwen2", rope_theta=1e6), dtype=torch.bfloat16)
    attention, slowest = model.model.layers[0].self_attn, [15, 31, 47, 63]
    attention.k_proj.bias[slowest], attention.q_proj.bias[slowest] = 170.0, 20.0
    tokens = torch.arange(10, 66)[None]

    def gap(implementation):
        model.config._attn_implementation = implementation
        return (model(tokens).logits.float().log_softmax(-1) - fused).abs().mean()

    fused = model(tokens).logits.float().log_softmax(-1)
    assert gap(stock._IMPLEMENTATION) < 0.02 and gap("eager") > 0.1
