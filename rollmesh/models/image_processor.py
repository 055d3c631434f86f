"""A vision model's own image preprocessing. Outside the engines and the learner, one token stands for each image."""

import io
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import PIL.Image

from rollmesh.errors import InputError
from rollmesh.models.info import ModelInfo
from rollmesh.types import Image
from rollmesh.utils.redaction import describe

_TEXT_INPUTS = {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"}


def decoded(image: Image) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(image.png)).convert("RGB")


class Processor:
    def __init__(self, model: ModelInfo) -> None:
        from transformers import AutoProcessor

        self._model = model
        self._processor = AutoProcessor.from_pretrained(model.local_folder())
        self.expansion = lru_cache(maxsize=256)(self._expansion)
        self._tokenizer = self._processor.tokenizer
        self.image_id = self._tokenizer.convert_tokens_to_ids(model.image_token)
        self._newlines = {token: text for text, token in self._tokenizer.get_vocab().items() if not text.strip("\n")}

    def expand(self, ids: Sequence[int], expansions: Sequence[Sequence[int]]) -> list[int]:
        """A context, with the token of each image replaced by its expansion."""
        whole: list[int] = []
        done = 0
        for expansion in expansions:
            place = ids.index(self.image_id, done)
            self._append(whole, ids[done:place])
            self._append(whole, expansion)
            done = place + 1
        self._append(whole, ids[done:])
        return whole

    def length(self, ids: Sequence[int], images: Sequence[Image]) -> int:
        return len(self.expand(ids, [self.expansion(image.size)[0] for image in images])) if images else len(ids)

    @property
    def joins_newlines(self) -> bool:
        return bool(self._newlines)

    def starts(self, ids: Sequence[int], expansions: Sequence[Sequence[int]]) -> list[int]:
        """Where each of the expansions is in the expanded context."""
        places = [place for place, token in enumerate(ids) if token == self.image_id]
        return [
            len(self.expand(ids[: place + 1], expansions[: index + 1])) - len(expansions[index])
            for index, place in enumerate(places)
        ]

    def pixels(self, image: Image) -> dict[str, Any]:
        """The arguments of the model's `get_image_features`."""
        return {key: value for key, value in self._process(decoded(image)).items() if key not in _TEXT_INPUTS}

    def _append(self, whole: list[int], part: Sequence[int]) -> None:
        """Gemma's processor writes newlines around an image, which make one token with any that they meet."""
        if whole and part and whole[-1] in self._newlines and part[0] in self._newlines:
            text = self._newlines[whole[-1]] + self._newlines[part[0]]
            whole[-1:] = self._tokenizer.encode(text, add_special_tokens=False)
            part = part[1:]
        whole += part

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
