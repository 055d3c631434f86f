"""Forced tokens are context to the learner, and every token that was sampled is trained on where it was drawn."""

import pytest

from rollmesh.types import Forced, Sample
from tests.support.learning import distance, first_gradient, make_worker, reference_gradient
from tests.support.models import load_model, reference_logprobs

CONTEXT = (5, 6, 7)
REPLIES = [
    ((11, 99, 14), Forced((10, 11, 12, 13, 14, 15, 1), (1, 2, 4))),  # 99 was refused, and 12 forced in its place
    ((98,), Forced((10, 11, 1), (0,))),
    ((10, 11, 20), None),
]


@pytest.mark.parametrize("packing", ["tree", "flat"])
@pytest.mark.slow
def test_the_gradient_is_that_of_each_draw_in_its_own_context(tiny, packing):
    model, samples, singly = load_model(tiny), [], []
    for episode, (sampled, forced) in enumerate(REPLIES):
        ids, places = (forced.ids, forced.places) if forced else (sampled, range(len(sampled)))
        draws = [(CONTEXT + ids[:place], (token,)) for place, token in zip(places, sampled, strict=True)]
        logprobs = tuple(reference_logprobs(model, *draw).item() for draw in draws)
        samples.append(Sample(CONTEXT, sampled, logprobs, 1.0, episode - 0.5, 0, episode, forced=forced))
        singly += [Sample(*draw, (one,), 1.0, episode - 0.5) for draw, one in zip(draws, logprobs, strict=True)]
    worker = make_worker(tiny, "optim.grad_clip=0", f"learner.packing={packing}")
    assert distance(first_gradient(worker, samples), reference_gradient(model, singly)) < 1e-5
