"""A prompt with pictures, as vLLM takes it."""

from dataclasses import replace
from typing import Any

from rollmesh.models.image_processor import Processor, decoded
from rollmesh.types import Request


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
