"""Batches for the learner, and GRPO written out plainly to compare it with."""

import random

import torch

from rollmesh.config import load_config
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.info import inspect_model
from rollmesh.models.weights import from_chunk
from rollmesh.types import Sample
from tests.support.models import reference_logits, reference_logprobs
from tests.support.vision import IMAGE, picture


def make_worker(folder, *overrides):
    config = load_config([], [f"model.path={folder}", *overrides])
    return LearnerWorker(inspect_model(config.model), config, torch.device("cpu"))


@torch.no_grad()
def make_batch(model, prompt_lengths=(12, 3, 40), members=3, turns=2, still=()):
    """A group for each prompt, with twins and shared first tokens in it. Groups in `still` have no advantage."""
    draw = random.Random(0)

    def tokens(count, choices=300):
        return tuple(draw.randrange(2, choices) for _ in range(count))

    samples = []
    for group, length in enumerate(prompt_lengths):
        prompt, temperature = tokens(length), (1.0, 0.7, 1.3)[group % 3]
        for member in range(members):
            context, advantage = prompt, draw.uniform(-1, 1) * (group not in still)
            for _ in range(turns):
                sampled = tokens(draw.randint(1, 4), choices=4)
                logprobs = tuple(reference_logprobs(model, context, sampled, temperature).tolist())
                samples.append(Sample(context, sampled, logprobs, temperature, advantage, group, member))
                context += sampled + tokens(3)
    return samples


@torch.no_grad()
def make_vision_batch(model):
    """Calls that share an image, that differ only in one, that hold two of different shapes, and that hold none."""
    first, other, wide = picture(0), picture(1), picture(2, (150, 60))
    opening = (5, 6, IMAGE, 7)
    calls = [
        (opening, (first,), (8, 9)),
        (opening, (first,), (8, 10, 11)),
        (opening, (other,), (8, 9)),
        ((*opening, 8, 9, IMAGE, 12), (first, wide), (13, 14)),
        ((*opening, 8, 10, IMAGE, 12), (first, first), (13,)),
        (tuple(range(20, 90)), (), (15, 16)),
    ]
    samples = []
    for number, (context, images, sampled) in enumerate(calls):
        logprobs = tuple(reference_logprobs(model, context, sampled, 1.0, images).tolist())
        samples.append(Sample(context, sampled, logprobs, 1.0, number - 2.5, 0, number, images))
    return samples


def reference_backward(model, samples, entropy_coef=0.0, low=0.2, high=0.2):
    """Each call in a forward pass of its own; the loss is the mean over sampled tokens."""
    total = sum(len(sample.sampled) for sample in samples)
    for sample in samples:
        logits = reference_logits(model, sample.context, sample.sampled, sample.images)
        policy = torch.distributions.Categorical(logits=logits / sample.temperature)
        ratio = (policy.log_prob(torch.tensor(sample.sampled)) - torch.tensor(sample.logprobs)).exp()
        gain = torch.minimum(ratio * sample.advantage, ratio.clamp(1 - low, 1 + high) * sample.advantage)
        (-(gain + entropy_coef * policy.entropy()).sum() / total).backward()


def tensors(chunks):
    return {name: value.clone() for chunk in chunks for name, value in from_chunk(chunk)}


def first_gradient(worker, samples):
    """The unclipped gradient of a whole first update, read back from Adam's first moment."""
    worker.update(samples, lr=0.0, seed=0)
    state = tensors(worker.state("optimizer"))
    return {name.removesuffix("/exp_avg"): value * 10 for name, value in state.items() if name.endswith("/exp_avg")}


def reference_gradient(model, samples, entropy_coef=0.0):
    model.zero_grad()
    reference_backward(model, samples, entropy_coef)
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def distance(found, expected):
    """The norm of the difference, relative to that of `expected`."""
    assert found.keys() == expected.keys()
    difference = torch.cat([(found[name].float() - expected[name]).flatten() for name in expected])
    return (difference.norm() / torch.cat([value.flatten() for value in expected.values()]).norm()).item()
