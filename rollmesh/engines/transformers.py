"""The embedded engine: continuous batching over a prefix cache, on any device that torch has."""

import itertools
from collections.abc import Container, Iterable, Iterator

import torch
from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

from rollmesh.config.schema import EngineConfig
from rollmesh.engines.prefix_cache import PrefixCache
from rollmesh.engines.reply import Vocabulary
from rollmesh.engines.row_cache import RowCache, checked_row_cache, row_inputs
from rollmesh.engines.sampling import Sequence, advance
from rollmesh.models.cpu_kernels import speed_up_linears
from rollmesh.models.device import dtype_name, pick_dtype
from rollmesh.models.info import ModelInfo, load_pretrained
from rollmesh.models.lora import expert_adapters, load_policy
from rollmesh.models.old_checkpoints import upgraded
from rollmesh.models.tree_attention import keep_scores_exact, takes_trees
from rollmesh.models.vision import Vision
from rollmesh.models.weights import Chunk, exactly, from_chunk, is_quantized
from rollmesh.types import Completion, Request

# Every query of a pass meets every key, masked or not, so sequences share a pass only up to this many keys.
_KEYS_PER_PASS = {"cpu": 2048, "cuda": 16384}
_Passes = Iterator[tuple[list[Sequence], torch.Tensor]]


class TransformersEngine:
    def __init__(self, config: EngineConfig, model: ModelInfo, device: torch.device, why: str | None = None) -> None:
        self._why = f" ({why})" if why else ""  # it was chosen over vLLM
        self._device = device
        self._vocabulary = Vocabulary(model)
        self._frozen, self._tower_unchanged = (
            model.freeze_vision,
            False,
        )  # the first load may bring a checkpoint's tower
        dtype = self._dtype = pick_dtype(model.dtype, device)
        self._folder = model.local_folder()
        self._model = load_policy(self._folder, dtype, model.adapter, device).to(device)
        self._adapted = model.adapter is not None
        self._vision = Vision(model, self._model, frozen=True) if model.image_token else None
        if device.type == "cpu":
            speed_up_linears(self._model)
        keep_scores_exact(self._model)
        self._trees = takes_trees(self._model)
        self._rows = None if self._trees else checked_row_cache(self._model, self._vision)
        self._cache = PrefixCache(self._vision)
        text = self._model.config.get_text_config()
        groups = getattr(text, "num_attention_heads", 1) / (getattr(text, "num_key_value_heads", None) or 1)
        token_bytes = 2 * text.num_hidden_layers * text.hidden_size / max(groups, 1) * dtype.itemsize
        self._cache_bytes = config.cache_gib * 2**30
        self._capacity = self._cache_bytes / token_bytes / 1.5  # the cache grows by half at a time
        self._sequences: list[Sequence] = []

    def describe(self) -> str:
        slow = "" if self._trees or self._rows else ", uncached and slow with this architecture"
        return f"Transformers, {self._device.type}, {dtype_name(self._model.dtype)}{slow}{self._why}"

    def add(self, key: str, request: Request) -> None:
        self._sequences.append(Sequence(key, request, self._keys(request), self._vocabulary, self._device))

    def abort(self, key: str) -> bool:
        self._remove({key})
        return True

    def pause(self) -> dict[str, int]:
        if self._rows:
            self._rows.keep(())
        return {sequence.key: sequence.reply.drawn for sequence in self._sequences}

    def resume(self) -> None:
        for sequence in self._sequences:
            sequence.tokens = [*self._keys(sequence.reply.request), *sequence.reply.ids]
            sequence.path.clear()

    @torch.no_grad()
    def step(self) -> dict[str, Completion]:
        finished: dict[str, Completion] = {}
        for sequences, logits in self._forward():
            finished |= advance(sequences, logits)
        self._remove(finished)
        return finished

    @torch.no_grad()
    def load(self, chunks: Iterable[Chunk]) -> None:
        self._cache.forget()
        self._forget_images(features=not self._tower_unchanged)
        self._tower_unchanged = self._frozen
        own = {
            name: parameter
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad or not self._adapted
        }
        on_experts = expert_adapters(self._model)
        for name in on_experts:
            own[name].zero_()
        for chunk in exactly(own, upgraded(chunks, self._folder), all_or_none=on_experts):
            for name, value in from_chunk(chunk):
                own[name].copy_(value)

    def forget(self) -> None:
        self._cache.forget()  # an image's features may stay, since each image is encoded alone

    def sleep(self) -> None:
        self._cache = PrefixCache(self._vision)
        self._forget_images(features=True)
        self._model.to("cpu")
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self._model.to(self._device)

    def discard(self) -> bool:
        if any(map(is_quantized, self._model.parameters())):  # they are small, and slow to make again
            return False
        for parameter in self._model.parameters():
            parameter.data = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        self.sleep()
        return True

    @torch.no_grad()
    def restore(self, chunks: Iterable[Chunk] | None) -> None:
        for parameter in self._model.parameters():
            parameter.data = torch.zeros(parameter.shape, dtype=parameter.dtype, device=self._device)
        self.wake()
        if chunks is None or self._adapted:
            own = {name.replace(".base_layer", ""): parameter for name, parameter in self._model.named_parameters()}
            for name, value in _base_parameters(self._folder, self._dtype).items():
                own[name].copy_(value)
        if chunks is not None:
            self.load(chunks)

    def _keys(self, request: Request) -> tuple[int, ...]:
        return self._vision.keys(request.prompt, request.images) if self._vision else request.prompt

    def _remove(self, keys: Container[str]) -> None:
        self._sequences = [sequence for sequence in self._sequences if sequence.key not in keys]
        if self._rows:
            self._rows.keep({sequence.key for sequence in self._sequences})
        if self._vision and not self._sequences:
            self._vision.release_images()

    def _forget_images(self, features: bool) -> None:
        if self._vision:
            self._vision.forget_keys()
            if features:
                self._vision.forget_features()

    def _forward(self) -> _Passes:
        """The next logits of as many sequences as the cache has room for, a pass at a time."""
        if self._trees:
            return self._as_trees()
        return self._as_rows(self._rows) if self._rows else self._uncached()

    def _uncached(self) -> _Passes:
        for sequence in self._sequences:
            inputs, _ = row_inputs(sequence.tokens, self._vision, self._device)
            yield [sequence], self._model(**inputs, use_cache=False, logits_to_keep=1).logits[:, -1]

    def _as_rows(self, cache: RowCache) -> _Passes:
        """The oldest sequences, as many as fit if each is padded to the longest; at least one."""
        longest = itertools.accumulate(map(_full_length, self._sequences), max)
        count = sum(cache.room_for(rows, length) <= self._cache_bytes for rows, length in enumerate(longest, 1))
        admitted = {sequence.key: sequence for sequence in self._sequences[: max(1, count)]}
        for keys, logits in cache.next_logits({key: sequence.tokens for key, sequence in admitted.items()}):
            yield [admitted[key] for key in keys], logits

    def _as_trees(self) -> _Passes:
        running = sorted(self._admit(), key=lambda sequence: sequence.path)  # neighbours now share the most
        batch: list[Sequence] = []
        keys: set[int] = set()
        for sequence in running:
            keys.update(sequence.path)
            if batch and len(keys) > max(_KEYS_PER_PASS[self._device.type], 2 * len(sequence.path)):
                yield batch, self._cache.next_logits(self._model, [sequence.path for sequence in batch])
                batch, keys = [], set(sequence.path)
            batch.append(sequence)
        if batch:
            yield batch, self._cache.next_logits(self._model, [sequence.path for sequence in batch])

    def _admit(self) -> list[Sequence]:
        """The oldest sequences, as many as would fill half of the cache if they shared nothing; at least one."""
        if self._cache.size > self._capacity and self._cache.size > sum(
            len(sequence.path) for sequence in self._sequences
        ):
            self._cache.forget()
            for sequence in self._sequences:
                sequence.path.clear()
        needs = itertools.accumulate(map(_full_length, self._sequences))
        admitted = self._sequences[: max(1, sum(need <= self._capacity / 2 for need in needs))]
        for sequence in admitted:
            self._cache.extend(sequence.path, sequence.tokens)
        return admitted


def _base_parameters(folder: str, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Without the progress bar, which would show at every step."""
    shown = is_progress_bar_enabled()
    disable_progress_bar()
    try:
        return dict(load_pretrained(folder, dtype).named_parameters())
    finally:
        if shown:
            enable_progress_bar()


def _full_length(sequence: Sequence) -> int:
    return len(sequence.request.prompt) + sequence.request.max_tokens
