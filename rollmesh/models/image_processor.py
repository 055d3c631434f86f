"""A vision model's own image preprocessing. Outside the engines and the learner, one token stands for each image."""

import io
from functools import lru_cache
from typing import Any

import PIL.Image

from rollmesh.errors import InputError
from rollmesh.models.info import ModelInfo
from rollmesh.types import Image
from rollmesh.utils.redaction import describe

_TEXT_INPUTS = {"input_ids", "attention_mask", "mm_token_type_ids"}


def decoded(image: Image) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(image.png)).convert("RGB")


class Processor:
    def __init__(self, model: ModelInfo) -> None:
        from transformers import AutoProcessor

        self._model = model
        self._processor = AutoProcessor.from_pretrained(model.local_folder())
        self.expansion = lru_cache(maxsize=256)(self._expansion)

    def pixels(self, image: Image) -> dict[str, Any]:
        """The arguments of the model's `get_image_features`."""
        return {key: value for key, value in self._process(decoded(image)).items() if key not in _TEXT_INPUTS}

    def _expansion(self, size: tuple[int, int]) -> tuple[tuple[int, ...], Any]:
        """The ids that the token of an image of this size stands for; and its grid of patches, if the model has one."""
        inputs = self._process(PIL.Image.new("RGB", size))
        return tuple(inputs["input_ids"][0].tolist()), inputs.get("image_grid_thw")

    def _process(self, picture: PIL.Image.Image) -> Any:
        options = {**self._model.processor_kwargs, "add_special_tokens": False, "return_tensors": "pt"}
        try:
            return self._processor(text=[self._model.image_token], images=[picture], **options)
        except (ValueError, TypeError) as error:
            size = f"{picture.width} x {picture.height}"
            raise InputError(f"{self._model.name} cannot process an image of {size}: {describe(error)}") from None
