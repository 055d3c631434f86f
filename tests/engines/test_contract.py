"""What every engine that runs a model must do."""

import json
from collections import Counter
from dataclasses import replace

import jsonschema
import pytest
import torch

from rollmesh.models.weights import to_chunks
from rollmesh.types import Request
from tests.support.engines import complete, largest_gap, make_engine, needs_two_devices, needs_vllm
from tests.support.models import load_model, make_model, make_tokenizer, reference_logprobs
from tests.support.remote import Child

PROMPT = tuple(range(10, 110))  # several of vLLM's cache blocks
VLLM = [pytest.mark.slow, needs_vllm]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("transformers", 1, True), id="transformers"),
        pytest.param(("transformers", 1, False), id="transformers-untied"),
        pytest.param(("vllm", 1, True), id="vllm", marks=VLLM),
        pytest.param(
            ("vllm", 2, False), id="vllm-untied-tensor-parallel", marks=[*VLLM, needs_two_devices, pytest.mark.extended]
        ),
    ],
)
def loaded(request, tmp_path_factory):
    name, width, tied = request.param
    folder = make_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=tied)
    arguments = folder, f"engine.name={name}", f"engine.tensor_parallel={width}"
    if name == "transformers":
        yield make_engine(*arguments), folder
    else:
        with Child() as child:
            yield child.hold(make_engine, *arguments), folder


@pytest.fixture
def engine(loaded):
    return loaded[0]


@pytest.fixture
def model(loaded):
    """The weights that the engine holds. A test may change both."""
    original = load_model(loaded[1])
    yield load_model(loaded[1])
    loaded[0].load(list(to_chunks(original.named_parameters())))


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.0, 0.3, 1.0, 1.7])
def test_logprobs_are_the_models_at_the_temperature(engine, model, temperature):
    requests = [Request(PROMPT[:length], 6, temperature, seed) for seed, length in enumerate((100, 100, 70, 1))]
    assert largest_gap(model, requests, complete(engine, requests)) < 2e-4


def test_temperature_zero_is_greedy(engine, model):
    (completion,) = complete(engine, [Request(PROMPT, 5, 0.0, 0)])
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=5, do_sample=False)[0, len(PROMPT) :]
    assert completion.ids == tuple(expected.tolist())


def test_a_seed_decides_the_reply_whatever_its_neighbours(engine):
    requests = [Request(PROMPT, 8, 1.0, 2**62 + seed) for seed in range(4)]
    together = [completion.ids for completion in complete(engine, requests)]
    assert together == [complete(engine, [request])[0].ids for request in requests]
    assert len(set(together)) == 4


def test_tokens_are_drawn_from_the_whole_distribution(engine, model):
    draws = 600
    counts = Counter(one.ids[0] for one in complete(engine, [Request(PROMPT[:9], 1, 0.6, n) for n in range(draws)]))
    chances, tokens = (model(torch.tensor([PROMPT[:9]])).logits[0, -1] / 0.6).softmax(-1).sort(descending=True)
    for band in (slice(0, 3), slice(3, 50), slice(50, 150), slice(150, None)):  # top-k or top-p would empty the last
        expected = draws * chances[band].sum().item()
        assert sum(counts[token] for token in tokens[band].tolist()) == pytest.approx(expected, abs=3 * expected**0.5)


@pytest.mark.slow
def test_a_reply_ends_with_its_stop_token_or_at_its_limit(engine):
    replies = [one.ids for one in complete(engine, [Request(PROMPT[:4], 40, 2.0, seed) for seed in range(40)])]
    assert all(1 not in ids[:-1] and (ids[-1] == 1 or len(ids) == 40) for ids in replies)
    assert {ids[-1] == 1 for ids in replies} == {True, False}


def test_a_reply_ends_with_the_token_that_completes_a_stop_string(engine):
    decode, requests = make_tokenizer().decode, [Request(PROMPT[:9], 12, 1.0, seed) for seed in range(6)]
    wholes = [one.ids for one in complete(engine, requests)]
    stops = [decode(ids[:6])[-3:] for ids in wholes]  # over several tokens, and often from within one
    stopped = complete(engine, [replace(one, stop=("never", stop)) for one, stop in zip(requests, stops, strict=True)])
    for whole, stop, completion in zip(wholes, stops, stopped, strict=True):
        assert completion.ids == next(whole[:end] for end in range(1, 7) if stop in decode(whole[:end]))


def test_an_aborted_request_leaves_the_others_alone_and_holds_up_no_load(engine, model):
    request = Request(PROMPT, 5, 0.0, 0)
    (alone,) = complete(engine, [request])
    engine.add("running", replace(request, max_tokens=300))
    engine.add("kept", request)
    finished = engine.step()
    engine.add("waiting", replace(request, max_tokens=1))
    assert engine.abort("running") and engine.abort("waiting")
    while not finished:
        finished = engine.step()
    assert {key: one.ids for key, one in finished.items()} == {"kept": alone.ids}
    engine.load(list(to_chunks(model.named_parameters())))  # vLLM refuses this while a request holds its cache


@pytest.mark.slow
def test_under_a_grammar_each_draw_has_the_models_own_logprob(engine, model):
    fields = {"way": {"enum": ["north", "south"]}, "why": {"type": "string", "maxLength": 3}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    grammar = f"start: %json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
    requests = [Request(PROMPT[:40], 60, 0.8, seed, grammar=grammar) for seed in range(4)]
    plain = [Request(PROMPT[:40], 20, 0.8, seed) for seed in range(2)]  # no mask may reach these
    completions = complete(engine, requests + plain)
    assert largest_gap(model, plain, completions[4:]) < 2e-4
    kept = []
    for completion in completions[:4]:
        ids, places = completion.forced.ids, completion.forced.places
        jsonschema.validate(json.loads(make_tokenizer().decode(ids)), schema)
        assert ids[-1] == 1 and places[0] == len('{"way":"')
        for place, token, logprob in zip(places, completion.ids, completion.logprobs, strict=True):
            expected = reference_logprobs(model, PROMPT[:40] + ids[:place], (token,), 0.8).item()
            assert logprob == pytest.approx(expected, abs=2e-4)
            kept.append(ids[place] == token)
    assert set(kept) == {True, False}


@pytest.mark.slow
def test_a_reply_under_a_grammar_follows_the_models_odds_among_what_is_allowed(engine, model):
    draws, chances = 400, (model(torch.tensor([PROMPT[:9]])).logits[0, -1] / 0.6).softmax(-1)
    allowed = [token for token in chances.argsort(descending=True).tolist() if token > 1][1:40:13]
    grammar = f"start: <[{','.join(map(str, allowed))}]>"
    completions = complete(engine, [Request(PROMPT[:9], 1, 0.6, seed, grammar=grammar) for seed in range(draws)])
    counts = Counter((one.forced or one).ids[0] for one in completions)
    assert counts.keys() == set(allowed)
    for token in allowed:
        expected = draws * (chances[token] / chances[allowed].sum()).item()
        assert counts[token] == pytest.approx(expected, abs=3 * expected**0.5)
    expected = draws * chances[allowed].sum().item()  # the draws themselves know nothing of the grammar
    assert sum(one.forced is None for one in completions) == pytest.approx(expected, abs=3 * expected**0.5)


@pytest.mark.parametrize(("limit", "reply"), [(1, "a"), (3, "abc"), (9, "abc<|im_end|>")])
def test_a_reply_that_its_grammar_fixes_still_has_a_draw(engine, limit, reply):
    (completion,) = complete(engine, [Request(PROMPT[:9], limit, 1.0, 0, grammar='start: "abc"')])
    assert make_tokenizer().decode(completion.forced.ids, False) == reply
    assert completion.forced.places == (len(completion.forced.ids) - 1,)


def test_a_refused_draw_ends_a_reply_that_may_end(engine):
    completions = complete(engine, [Request(PROMPT[:9], 30, 1.0, seed, grammar='start: "ab"+') for seed in range(8)])
    for completion in completions:
        ids, places = completion.forced.ids, completion.forced.places
        assert [ids[place] for place in places] == [*completion.ids[:-1], 1]


def test_a_grammar_that_cannot_be_kept_fails_its_own_request_alone(engine):
    bad, good = complete(engine, [Request(PROMPT, 5, 0.0, 0, grammar=text) for text in ("start: missing", "")])
    assert "missing" in bad.refusal and (good.refusal, len(good.ids)) == ("", 5)


def test_the_last_place_of_the_context_can_be_sampled(engine, model):
    requests = [Request((PROMPT * 6)[:511], 1, 1.0, 0)]
    assert largest_gap(model, requests, complete(engine, requests)) < 2e-4


def test_new_weights_take_effect_even_for_a_cached_prefix(engine, model):
    requests = [Request(PROMPT, 4, 1.0, seed) for seed in range(2)]
    for _ in range(2):
        before = complete(engine, requests)
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        assert largest_gap(model, requests, before) > 0.1
        engine.sleep()
        engine.wake()
        engine.load(list(to_chunks(model.named_parameters(), limit=20_000)))  # chunks part even a layer's q, k and v
        assert largest_gap(model, requests, complete(engine, requests)) < 2e-4
