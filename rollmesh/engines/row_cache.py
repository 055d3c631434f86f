"""Sampling with a model's own cache, for models that take no trees, such as those with recurrent layers.

Equal prompts that arrive together are read once. After that each sequence is one row of a batch. Rows of different
lengths share a batch where the cache's layers are known: shorter rows' keys and values are padded on the left, and
masked. A recurrent state never meets that padding, since every prompt is read alone.
"""

import inspect
import logging
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer, LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

from rollmesh.models.tree_attention import is_rounding
from rollmesh.models.vision import Vision

log = logging.getLogger(__name__)

_JOINABLE = (DynamicLayer, LinearAttentionLayer, LinearAttentionAndFullAttentionLayer)


@dataclass
class _Row:
    """How many of a sequence's tokens are cached, and the position of the next, which images make differ."""

    key: str
    length: int
    position: int


@dataclass
class _Batch:
    cache: Any
    rows: list[_Row]


class RowCache:
    """Without `joins`, only the sequences of one prompt share a batch."""

    def __init__(self, model: Any, vision: Vision | None, joins: bool) -> None:
        self._model, self._vision, self._joins = model, vision, joins
        takes = inspect.signature(model.forward).parameters
        self._argument = "cache_params" if "cache_params" in takes else "past_key_values"
        self._takes_positions = "position_ids" in takes
        self._batches: list[_Batch] = []
        self._state_bytes = self._token_bytes = 0

    def room_for(self, rows: int, length: int) -> int:
        """The bytes that a batch takes, judging by the last prompt that was read."""
        return rows * (self._state_bytes + length * self._token_bytes)

    def keep(self, keys: Container[str]) -> None:
        """Forget all other sequences."""
        for batch in self._batches:
            kept = [index for index, row in enumerate(batch.rows) if row.key in keys]
            if 0 < len(kept) < len(batch.rows):
                batch.cache.reorder_cache(torch.tensor(kept, device=self._model.device))
            batch.rows = [batch.rows[index] for index in kept]
        self._batches = [batch for batch in self._batches if batch.rows]

    def next_logits(self, sequences: Mapping[str, list[int]]) -> Iterator[tuple[list[str], torch.Tensor]]:
        """The logits that follow each sequence, a pass at a time. Each is new, or one token longer than last time."""
        self.keep(sequences)
        if self._joins and len(self._batches) > 1:
            self._batches = [_joined(self._batches)]
        known = {row.key for batch in self._batches for row in batch.rows}
        prompts = defaultdict(list)
        for key in (key for key in sequences if key not in known):
            prompts[tuple(sequences[key])].append(key)
        for batch in self._batches:
            keys = [row.key for row in batch.rows]
            yield keys, self._decode(batch, [sequences[key][-1] for key in keys])
        for prompt, keys in prompts.items():
            yield keys, self._prefill(prompt, keys)

    def _prefill(self, prompt: tuple[int, ...], keys: list[str]) -> torch.Tensor:
        inputs, position = row_inputs(prompt, self._vision, self._model.device)
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        cache = output[self._argument]
        self._joins &= all(type(layer) in _JOINABLE for layer in cache.layers)
        self._state_bytes = sum(one.nbytes for states in _states(cache) for one in states.values() if one is not None)
        self._token_bytes = sum(2 * layer.keys[..., :1, :].nbytes for layer in _attention_layers(cache))
        cache.reorder_cache(self._put([0] * len(keys)))
        self._batches.append(_Batch(cache, [_Row(key, len(prompt), position) for key in keys]))
        return output.logits[:, -1].expand(len(keys), -1)

    def _decode(self, batch: _Batch, tokens: list[int]) -> torch.Tensor:
        inputs = {"input_ids": self._put(tokens)[:, None], self._argument: batch.cache}
        if self._takes_positions:
            inputs["position_ids"] = self._put([row.position for row in batch.rows])[:, None]
        lengths = [row.length for row in batch.rows]
        layers = _attention_layers(batch.cache) if self._joins else []
        for layer in layers:  # without the padding for a longer row that has ended
            layer.keys, layer.values = (_fitted(tensor, max(lengths)) for tensor in (layer.keys, layer.values))
        if layers and min(lengths) < max(lengths):
            distances = torch.arange(max(lengths), -1, -1, device=self._model.device)
            inputs["attention_mask"] = (distances <= self._put(lengths)[:, None]).long()
        for row in batch.rows:
            row.length += 1
            row.position += 1
        return self._model(**inputs, use_cache=True).logits[:, -1]

    def _put(self, array: Any) -> torch.Tensor:
        return torch.as_tensor(array, device=self._model.device)


def row_inputs(tokens: Sequence[int], vision: Vision | None, device: torch.device) -> tuple[dict[str, Any], int]:
    """The arguments with which a model reads one whole sequence, and the position of the token after it."""
    inputs = {"input_ids": torch.tensor([tokens], device=device)}
    if not (vision and (steps := vision.rotary_steps(np.array(tokens)))):
        return inputs, len(tokens)
    offsets, moves = steps
    positions = torch.from_numpy(offsets + moves.cumsum() - moves).to(device)
    return inputs | {"position_ids": positions[:, None]}, int(moves.sum())


def checked_row_cache(model: Any, vision: Vision | None) -> RowCache | None:
    """The fastest that gives what this model gives without a cache; None if neither does."""
    for joins in (True, False):
        cache = RowCache(model, vision, joins)
        try:
            difference = _difference(model, cache)
        except (TypeError, ValueError, RuntimeError, AttributeError, LookupError):
            log.info("the model's cache does not serve (joins=%s)", joins, exc_info=True)
            continue
        log.info("cached and uncached log-probs differ by %g (joins=%s)", difference, joins)
        if is_rounding(difference, model.dtype):
            cache.keep(())
            return cache
    return None


@torch.no_grad()
def _difference(model: Any, cache: RowCache) -> float:
    """Over a few steps of twins and a far shorter sequence, which outlasts them."""
    vocabulary = model.config.get_text_config().vocab_size
    drawn = torch.randint(vocabulary, (3, 24), generator=torch.Generator().manual_seed(0)).tolist()
    whole = {"one": drawn[0], "twin": drawn[0][:-3] + drawn[1][:3], "short": drawn[2][:6]}
    expected = {
        key: model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0].float()
        for key, tokens in whole.items()
    }
    prompts, differences = {"one": 21, "twin": 21, "short": 2}, defaultdict(list)
    for step in range(5):
        sequences = {key: whole[key][: size + step] for key, size in prompts.items() if size + step <= len(whole[key])}
        for keys, logits in cache.next_logits(sequences):
            for key, found in zip(keys, logits.float(), strict=True):
                right = expected[key][len(sequences[key]) - 1]
                differences[key].append(found.log_softmax(-1) - right.log_softmax(-1))
    return torch.stack([torch.cat(own).abs().mean() for own in differences.values()]).max().item()


def _joined(batches: list[_Batch]) -> _Batch:
    """One batch of all their rows, in the cache of the first."""
    caches, rows = [batch.cache for batch in batches], [row for batch in batches for row in batch.rows]
    longest = max(row.length for row in rows)
    for layers in zip(*map(_attention_layers, caches), strict=True):
        layers[0].keys = torch.cat([_fitted(layer.keys, longest) for layer in layers])
        layers[0].values = torch.cat([_fitted(layer.values, longest) for layer in layers])
    for states in zip(*map(_states, caches), strict=True):
        for index in (index for index, state in states[0].items() if state is not None):
            states[0][index] = torch.cat([own[index] for own in states])
    return _Batch(caches[0], rows)


def _fitted(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """Keys or values, cut or padded on the left."""
    missing = length - tensor.shape[-2]
    return pad(tensor, (0, 0, missing, 0)) if missing > 0 else tensor[..., -length:, :]


def _attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if isinstance(layer, DynamicLayer) and layer.is_initialized]


def _states(cache: Any) -> list[dict[int, Any]]:
    recurrent = (layer for layer in cache.layers if isinstance(layer, LinearAttentionLayer))
    return [states for layer in recurrent for states in (layer.conv_states, layer.recurrent_states)]
