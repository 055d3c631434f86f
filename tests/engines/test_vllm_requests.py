"""A reply with forced tokens is several requests to vLLM, and each must see the pictures of the first."""

import pytest

from rollmesh.types import Request
from tests.support.engines import complete, make_engine, needs_vllm
from tests.support.models import reference_logprobs
from tests.support.remote import Child
from tests.support.vision import IMAGE, load_eager, make_vision_model, picture

pytestmark = [pytest.mark.slow, pytest.mark.extended, needs_vllm]


def gaps_under_a_grammar(folder):
    prompt, grammar = (5, IMAGE, *range(10, 50)), 'start: "go " /[a-z]{3}/ " and " /[0-9]{2}/'
    requests = [Request(prompt, 30, 0.8, seed, images=(picture(seed),), grammar=grammar) for seed in range(2)]
    model, gaps = load_eager(folder), []
    for request, completion in zip(requests, complete(make_engine(folder, "engine.name=vllm"), requests), strict=True):
        for place, token, logprob in zip(completion.forced.places, completion.ids, completion.logprobs, strict=True):
            reply = (*completion.forced.ids[:place], token)
            gaps.append(abs(reference_logprobs(model, prompt, reply, 0.8, request.images)[-1].item() - logprob))
    return gaps


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_every_draw_under_a_grammar_sees_the_pictures(tmp_path, kind):
    seeing = make_vision_model(tmp_path, kind)
    with Child() as child:
        assert max(child.submit(gaps_under_a_grammar, seeing).result()) < 2e-4
