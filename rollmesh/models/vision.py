"""Lets a vision model read prefix trees.

Each place in a sequence gets a key: a token's id, or else a number that names one feature vector of one image. Trees
and caches merge by key, so equal images are shared and different ones never are. The model takes keys as `input_ids`.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from rollmesh.models.image_processor import Processor
from rollmesh.models.info import ModelInfo
from rollmesh.types import Image

_SHIFT = 32  # a key is the image's number, from 1, and below that the index of the feature
_CACHED_IMAGES = 64


@dataclass(frozen=True)
class _Layout:
    """What an image's token expands to. `offsets` are its features' rotary positions: time, row and column."""

    ids: np.ndarray
    is_feature: np.ndarray
    offsets: np.ndarray | None


class Vision:
    """Takes over the base model's `forward`. The features of a `frozen` tower are cached until `forget_features`."""

    def __init__(self, info: ModelInfo, model: Any, frozen: bool) -> None:
        self._model, self._frozen = model, frozen
        self._processor = Processor(info)
        self._token = model.config.image_token_id
        self._rotary = hasattr(model.model, "get_rope_index")
        self._layout = lru_cache(maxsize=256)(self._lay_out)
        self._numbers: dict[str, int] = {}
        self._sizes: dict[int, tuple[int, int]] = {}
        self._images: dict[int, Image] = {}
        self._features: OrderedDict[str, torch.Tensor] = OrderedDict()

        language = {name for name, module in model.named_modules() if module in (model.get_decoder(), model.lm_head)}
        self._tower = [name for name, _ in model.named_parameters() if not name.startswith(tuple(language))]
        for name in self._tower:
            model.get_parameter(name).requires_grad_(not frozen)
        # Inside `forward`, since only there has FSDP gathered the embeddings and the tower.
        model.model.forward = partial(self._forward, model.model.forward)

    def keys(self, ids: Sequence[int], images: Sequence[Image]) -> tuple[int, ...]:
        """The keys of a context, in which one token stands for each image."""
        keys: list[int] = []
        done = 0
        for image in images:
            place = ids.index(self._token, done)
            number = self._numbers.setdefault(image.digest, len(self._numbers) + 1)
            self._images[number], self._sizes[number] = image, image.size
            layout = self._layout(image.size)
            features = (number << _SHIFT) + layout.is_feature.cumsum() - 1
            keys += [*ids[done:place], *np.where(layout.is_feature, features, layout.ids).tolist()]
            done = place + 1
        return (*keys, *ids[done:])

    def rotary_steps(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """For models with three-dimensional positions: each key's offsets from a counter, and how far it moves that.

        Text moves the counter by one. An image's features share one value of it, and the last moves it past them all.
        """
        if not self._rotary:
            return None
        offsets, moves = np.zeros((3, len(keys)), dtype=np.int64), np.ones(len(keys), dtype=np.int64)
        numbers, indices = np.divmod(keys, 1 << _SHIFT)
        for number in np.unique(numbers[numbers > 0]).tolist():
            own, grid = numbers == number, self._layout(self._sizes[number]).offsets
            assert grid is not None
            offsets[:, own] = grid[:, indices[own]]
            moves[own] = np.where(indices[own] == grid.shape[1] - 1, grid.max() + 1, 0)
        return offsets, moves

    def release_images(self) -> None:
        """Once no sequence is in use. Keys keep their meaning."""
        self._images.clear()

    def forget_keys(self) -> None:
        for table in (self._numbers, self._sizes, self._images):
            table.clear()

    def forget_features(self) -> None:
        self._features.clear()

    def _forward(self, forward: Any, input_ids: torch.Tensor, **inputs: Any) -> Any:
        numbers, indices = input_ids[0] >> _SHIFT, input_ids[0] & ((1 << _SHIFT) - 1)
        embeddings = self._model.get_input_embeddings()(torch.where(numbers > 0, self._token, indices))
        for number in numbers[numbers > 0].unique().tolist():
            (places,) = (numbers == number).nonzero(as_tuple=True)
            features = self._encode(self._images[number]).to(embeddings.dtype)
            embeddings = embeddings.index_copy(0, places, features[indices[places]])
        if not self._frozen and torch.is_grad_enabled():
            # FSDP's workers must reduce the same gradients, also when some of them saw no image.
            embeddings = embeddings + 0 * sum(self._model.get_parameter(name).flatten()[0] for name in self._tower)
        return forward(**inputs | {"inputs_embeds": embeddings[None]})

    def _encode(self, image: Image) -> torch.Tensor:
        features = self._features.pop(image.digest, None)
        if features is None:
            inputs = {key: value.to(self._model.device) for key, value in self._processor.pixels(image).items()}
            parts = self._model.model.get_image_features(**inputs, return_dict=True).pooler_output
            features = torch.cat(list(parts))
        if self._frozen:
            self._features[image.digest] = features
            if len(self._features) > _CACHED_IMAGES:
                self._features.popitem(last=False)
        return features

    def _lay_out(self, size: tuple[int, int]) -> _Layout:
        expansion, grid = self._processor.expansion(size)
        ids = np.array(expansion)
        offsets = None
        if self._rotary:
            row = torch.tensor([[token for token in expansion if token == self._token]])
            positions, _ = self._model.model.get_rope_index(row, torch.ones_like(row), image_grid_thw=grid)
            offsets = positions[:, 0].numpy()
        return _Layout(ids, ids == self._token, offsets)
