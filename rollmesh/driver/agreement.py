"""What the sampler is asked at the start of a run, to compare it and the learner with the stock model."""

import itertools

import numpy as np
from tokenizers import Tokenizer

from rollmesh.config.schema import Images
from rollmesh.harness.images import prepare_image
from rollmesh.models.info import TRIAL_IMAGE_SIDE, ModelInfo
from rollmesh.rollout.render import Message, Renderer
from rollmesh.types import Request

_REPLY = 16
_SHORT = 24
_BEYOND = 40


def trial_requests(model: ModelInfo, version: int) -> list[Request]:
    """A short prompt, one that goes on from it past the model's `special_length`, and one with a picture if it sees."""
    reply = min(_REPLY, model.context // 2)
    length = min(model.special_length + _BEYOND, model.context - reply)
    tokenizer, tokens = Tokenizer.from_str(model.tokenizer), []
    # Real words, since on random tokens a model is more sensitive to rounding than in any episode.
    for number in itertools.count(1):
        line = f"Parcel {number} weighs {number * 7919 % 997} grams and goes to door {number * 31 % 43}.\n"
        tokens += tokenizer.encode(line, add_special_tokens=False).ids
        if len(tokens) >= length:
            break
    requests = [Request(tuple(tokens[:end]), reply, 1.0, 0, version) for end in (length, min(_SHORT, length))]
    if model.image_token:
        squares = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
        side = TRIAL_IMAGE_SIDE // 4
        images, renderer = (prepare_image(squares.repeat(side, 0).repeat(side, 1), Images()),), Renderer(model)
        prompt = renderer.render([Message("user", "Name the colours.", images=images)])
        if renderer.length(prompt, images) + reply <= model.context:
            requests.append(Request(prompt, reply, 1.0, 0, version, images=images))
    return requests
