"""Keys and values for the Transformers engine, kept as a tree so that no prefix is computed or stored twice."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from rollmesh.models.tree_attention import tree_masks
from rollmesh.models.vision import Vision

_PREFILL = 2048  # a longer prompt goes in parts, since a pass has a mask of its new tokens by all tokens


class PrefixCache(DynamicCache):
    """Every token in a given context has one slot. A path is the slots of a sequence, from its first token on."""

    def __init__(self, vision: Vision | None = None) -> None:
        super().__init__()
        self._vision = vision
        self._slots: dict[tuple[int, int], int] = {}
        self._tokens: list[int] = []
        self._computed = np.zeros(0, dtype=bool)
        self._pools: dict[tuple[int, int], torch.Tensor] = {}
        self._writing = self._reading = torch.zeros(0, dtype=torch.long)

    @property
    def size(self) -> int:
        return len(self._tokens)

    def forget(self) -> None:
        """Empty the cache, but keep its memory."""
        self._slots.clear()
        self._tokens.clear()
        self._computed[:] = False

    def extend(self, path: list[int], tokens: Sequence[int]) -> None:
        """Lengthen `path` until it covers `tokens`."""
        for token in tokens[len(path) :]:
            slot = self._slots.setdefault((path[-1] if path else -1, token), len(self._tokens))
            if slot == len(self._tokens):
                self._tokens.append(token)
            path.append(slot)

    def next_logits(self, model: Any, paths: Sequence[Sequence[int]]) -> torch.Tensor:
        """The logits that follow each path. Only the slots that are not yet computed go through the model."""
        if len(self._computed) < self.size:
            self._computed = np.pad(self._computed, (0, self.size))
        for path in paths:
            for stop in range(_PREFILL, len(path), _PREFILL):
                if not self._computed[path[stop - 1]]:
                    rest_of_image = self._lookahead(np.array([self._tokens[path[stop - 1]]]))[0]
                    self._forward(model, [path[: stop + rest_of_image]])
        return self._forward(model, paths)

    def _forward(self, model: Any, paths: Sequence[Sequence[int]]) -> torch.Tensor:
        lengths = np.array([len(path) for path in paths])
        owners = np.repeat(np.arange(len(paths)), lengths)
        keys, first, columns = np.unique(np.concatenate(paths), return_index=True, return_inverse=True)
        depths = np.concatenate([np.arange(length) for length in lengths])[first]
        on_path = np.zeros((len(paths), len(keys)), dtype=bool)
        on_path[owners, columns] = True

        tips = columns[lengths.cumsum() - 1]
        queries = np.union1d(np.flatnonzero(~self._computed[keys]), tips)  # logits are not cached, so tips always run
        tokens, positions = np.array([self._tokens[slot] for slot in keys]), depths[None, queries]
        reach = depths[queries] + self._lookahead(tokens[queries])
        sees = on_path[owners[first[queries]]] & (depths[None, :] <= reach[:, None])
        wanted, rows = np.unique(np.searchsorted(queries, tips), return_inverse=True)

        if self._vision and (steps := self._vision.rotary_steps(tokens)):
            offsets, moves = steps
            positions = (offsets[:, queries] + sees @ moves - moves[queries])[:, None]

        def put(array: Any) -> torch.Tensor:
            return torch.as_tensor(array, device=model.device)

        self._writing, self._reading = put(keys[queries]), put(keys)
        logits = model(
            input_ids=put(tokens[None, queries]),
            position_ids=put(positions),
            attention_mask=tree_masks(model.config, put(sees), put(depths[queries]), put(depths), model.dtype),
            past_key_values=self,
            use_cache=True,
            logits_to_keep=put(wanted),
        ).logits[0]
        self._computed[keys] = True
        return (logits if len(logits) == len(wanted) else logits[put(wanted)])[put(rows)]

    def _lookahead(self, tokens: np.ndarray) -> np.ndarray:
        ahead = self._vision.lookahead(tokens) if self._vision else None
        return np.zeros_like(tokens) if ahead is None else ahead

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> tuple[Any, ...]:
        """Called by each attention layer: stores the queries' keys and values, and returns all that they may see."""
        return tuple(self._exchange((layer, kind), new[0]) for kind, new in enumerate((keys, values)))

    def _exchange(self, name: tuple[int, int], new: torch.Tensor) -> torch.Tensor:
        heads, _, width = new.shape
        pool = self._pools.get(name, new[:, :0])
        if pool.shape[1] < self.size:
            grown = new.new_empty(heads, self.size + self.size // 2, width)
            grown[:, : pool.shape[1]] = pool
            pool = self._pools[name] = grown
        pool.index_copy_(1, self._writing, new)
        return pool.index_select(1, self._reading)[None]
