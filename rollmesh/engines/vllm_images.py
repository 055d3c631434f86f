"""Pictures as vLLM takes them: in a prompt, and in the limits by which it sets memory aside."""

import math
from dataclasses import replace
from typing import Any

from transformers import AutoProcessor

from rollmesh.models.image_processor import Processor, decoded
from rollmesh.models.info import ModelInfo
from rollmesh.types import Request

_SIZE_KEYS = "size", "min_pixels", "max_pixels"


def bounded_processor_kwargs(model: ModelInfo) -> dict[str, Any]:
    """vLLM profiles the largest picture that the processor lets through, which for Qwen's is 16,384 tokens.

    These settings let through no more than the run can show, and treat each of its pictures as the learner's do. vLLM's
    own `width` and `height` would shrink the picture that it profiles, but not the budget that the picture stands for.
    """
    if not (model.max_image_side and (pixels := pixel_range(model))):
        return dict(model.processor_kwargs)
    others = {key: value for key, value in model.processor_kwargs.items() if key not in _SIZE_KEYS}
    return others | {"size": {"shortest_edge": pixels[0], "longest_edge": pixels[1]}}


def pixel_range(model: ModelInfo) -> tuple[int, int] | None:
    """The fewest and the most pixels that the tower gets; None if every picture is brought to one size."""
    processor, given = AutoProcessor.from_pretrained(model.local_folder()).image_processor, model.processor_kwargs
    if not hasattr(processor, "merge_size"):
        return None
    size = dict(processor.size) | dict(given.get("size") or {})
    least, most = given.get("min_pixels") or size["shortest_edge"], given.get("max_pixels") or size["longest_edge"]
    if not model.max_image_side:
        return least, most
    unit = processor.patch_size * processor.merge_size
    side = math.ceil(model.max_image_side / unit) * unit
    needed = max(side**2, 2 * least)  # a small picture is enlarged, and its sides are then rounded up
    return least, min(most, needed)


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
