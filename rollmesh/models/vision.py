"""Lets a vision model read prefix trees.

Each place in a sequence gets a key: a token's id, or else a number that names one feature vector of one image. Trees
and caches merge by key, so equal images are shared and different ones never are. The model takes keys as `input_ids`.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from rollmesh.models.image_processor import Processor
from rollmesh.models.info import BIDIRECTIONAL_IMAGES, ModelInfo
from rollmesh.models.tower import tower_names
from rollmesh.types import Image

_SHIFT = 32  # a key is the image's number, from 1, and below that the index of the feature
_CACHED_IMAGES = 64


@dataclass(frozen=True)
class _Layout:
    """What an image's token expands to.

    For each feature, `offsets` has its rotary position (time, row and column), and `following` how many features come
    right after it.
    """

    ids: np.ndarray
    is_feature: np.ndarray
    offsets: np.ndarray | None
    following: np.ndarray


class Vision:
    """Takes over the base model's `forward`. The features of a `frozen` tower are cached until `forget_features`.

    All that needs the tower's weights is a function that `with_tower` calls: once in each pass while there are images,
    whether or not that pass has one. A backend may replace it, to gather the weights on all workers together.
    """

    def __init__(self, info: ModelInfo, model: Any, frozen: bool) -> None:
        self._model, self._frozen = model, frozen
        self._processor = Processor(info)
        self._token = model.config.image_token_id
        self._rotary = hasattr(model.model, "get_rope_index")
        self._bidirectional = model.config.model_type in BIDIRECTIONAL_IMAGES
        self._layout = lru_cache(maxsize=256)(self._lay_out)
        self._numbers: dict[str, int] = {}
        self._sizes: dict[int, tuple[int, int]] = {}
        self._images: dict[int, Image] = {}
        self._features: OrderedDict[str, torch.Tensor] = OrderedDict()

        self.with_tower: Callable[[Callable[[], Any]], Any] = operator.call
        self._tower = tower_names(model)
        for name in self._tower:
            model.get_parameter(name).requires_grad_(not frozen)
        # Inside `forward`, since only there has FSDP gathered the embeddings.
        model.model.forward = partial(self._forward, model.model.forward)

    def keys(self, ids: Sequence[int], images: Sequence[Image]) -> tuple[int, ...]:
        """The keys of a context, in which one token stands for each image."""
        expansions = []
        for image in images:
            number = self._numbers.setdefault(image.digest, len(self._numbers) + 1)
            self._images[number], self._sizes[number] = image, image.size
            layout = self._layout(image.size)
            features = (number << _SHIFT) + layout.is_feature.cumsum() - 1
            expansions.append(np.where(layout.is_feature, features, layout.ids).tolist())
        return tuple(self._processor.expand(ids, expansions))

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

    def lookahead(self, keys: np.ndarray) -> np.ndarray | None:
        """How many of the keys that follow each one it sees, where a model lets an image's features see each other."""
        numbers, indices = np.divmod(keys, 1 << _SHIFT)
        if not (self._bidirectional and numbers.any()):
            return None
        ahead = np.zeros(len(keys), dtype=np.int64)
        for number in np.unique(numbers[numbers > 0]).tolist():
            own = numbers == number
            ahead[own] = self._layout(self._sizes[number]).following[indices[own]]
        return ahead

    def release_images(self) -> None:
        """Once no sequence is in use. Keys keep their meaning."""
        self._images.clear()

    def forget_keys(self) -> None:
        for table in (self._numbers, self._sizes, self._images):
            table.clear()

    def forget_features(self) -> None:
        self._features.clear()

    def _forward(self, forward: Any, input_ids: torch.Tensor, **inputs: Any) -> Any:
        is_feature = input_ids >> _SHIFT > 0
        embeddings = self._model.get_input_embeddings()(input_ids.masked_fill(is_feature, 0))
        see = partial(self._see, input_ids[is_feature])
        levels, zero = self.with_tower(see) if self._images else see()
        if zero is not None:
            embeddings = embeddings + zero
        if levels is None:
            return forward(**inputs | {"inputs_embeds": embeddings})
        features, *deeper = levels.to(embeddings.dtype)
        inputs["inputs_embeds"] = embeddings.masked_scatter(is_feature[..., None], features)
        if not deeper:
            return forward(**inputs)
        # Qwen3-VL's decoder adds these after its first layers, and the model around it has no argument for them.
        extra = {"visual_pos_masks": is_feature, "deepstack_visual_embeds": deeper}
        decoder = self._model.get_decoder()
        with decoder.register_forward_pre_hook(lambda _, args, given: (args, given | extra), with_kwargs=True):
            return forward(**inputs)

    def _see(self, keys: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The features that these keys name, and a zero that gives all of a trained tower a gradient.

        FSDP's workers must reduce the same gradients, also when only others got the batch's images. A batch without any
        leaves the tower without gradients, and so without Adam's state and weight decay.
        """
        zero = None
        if self._images and not self._frozen and torch.is_grad_enabled():
            zero = 0 * torch.stack([self._model.get_parameter(name).flatten()[0] for name in self._tower]).sum()
        return self._look_up(keys) if len(keys) else None, zero

    def _look_up(self, keys: torch.Tensor) -> torch.Tensor:
        numbers, owners = (keys >> _SHIFT).unique(return_inverse=True)
        encoded = [self._encode(self._images[number]) for number in numbers.tolist()]
        starts = torch.tensor([0, *(features.shape[1] for features in encoded)], device=keys.device).cumsum(0)
        return torch.cat(encoded, 1).index_select(1, starts[owners] + (keys & ((1 << _SHIFT) - 1)))

    def _encode(self, image: Image) -> torch.Tensor:
        """(levels, features, width). The first level takes the place of embeddings; most models have no other."""
        features = self._features.pop(image.digest, None)
        if features is None:
            inputs = {key: value.to(self._model.device) for key, value in self._processor.pixels(image).items()}
            output = self._model.model.get_image_features(**inputs, return_dict=True)
            levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
            features = torch.stack([torch.cat(list(parts)) for parts in levels])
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
        is_feature = ids == self._token
        features, breaks = np.flatnonzero(is_feature), np.flatnonzero(~np.append(is_feature, False))
        following = breaks[np.searchsorted(breaks, features)] - features - 1
        return _Layout(ids, is_feature, offsets, following)
