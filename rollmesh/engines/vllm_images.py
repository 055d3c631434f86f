"""Pictures as vLLM takes them: in a prompt, and in the limits by which it sets memory aside."""

import math
from dataclasses import replace
from typing import Any

from transformers import AutoProcessor

from rollmesh.models.image_processor import Processor, decoded
from rollmesh.models.info import ModelInfo
from rollmesh.types import Request


def bounded_processor_kwargs(model: ModelInfo) -> dict[str, Any]:
    """vLLM profiles the largest picture that the processor lets through, which for Qwen's is 16,384 tokens.

    These settings let through no more than the run can show, and treat each of its pictures as the learner's do. vLLM's
    own `width` and `height` would shrink the picture that it profiles, but not the budget that the picture stands for.
    """
    given = dict(model.processor_kwargs)
    if not model.max_image_side:
        return given
    processor = AutoProcessor.from_pretrained(model.local_folder()).image_processor
    if not hasattr(processor, "merge_size"):  # the others bring every picture to one size
        return given
    size = dict(processor.size) | dict(given.pop("size", None) or {})
    least = given.pop("min_pixels", None) or size["shortest_edge"]
    most = given.pop("max_pixels", None) or size["longest_edge"]
    unit = processor.patch_size * processor.merge_size
    side = math.ceil(model.max_image_side / unit) * unit
    needed = max(side**2, 2 * least)  # a small picture is enlarged, and its sides are then rounded up
    return given | {"size": {"shortest_edge": least, "longest_edge": min(most, needed)}}


def prompt_with_images(engine: Any, processor: Processor, request: Request) -> dict[str, Any]:
    from rollmesh.engines.vllm_compat import render_with_images

    images = {
        "multi_modal_data": {"image": [decoded(image) for image in request.images]},
        "multi_modal_uuids": {"image": [image.digest for image in request.images]},
    }
    if not processor.joins_newlines:
        return render_with_images(engine, {"prompt_token_ids": list(request.prompt), **images})
    # vLLM joins only some of the newlines around Gemma's images, and also joins those of earlier replies. So it gets
    # the images alone, and they are then moved to their places among the learner's ids.
    prompt = render_with_images(engine, {"prompt_token_ids": [processor.image_id] * len(request.images), **images})
    expansions = [processor.expansion(image.size)[0] for image in request.images]
    places = zip(prompt["mm_placeholders"]["image"], processor.starts(request.prompt, expansions), strict=True)
    return prompt | {
        "prompt_token_ids": processor.expand(request.prompt, expansions),
        "mm_placeholders": {"image": [replace(place, offset=start) for place, start in places]},
    }
