"""Puts weights and adapters into vLLM, and proves that it took them. vLLM itself only logs what it leaves out."""

import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from rollmesh.engines.spilled_tensors import SpilledTensors
from rollmesh.errors import Disagreement
from rollmesh.models.info import ModelInfo, packed_format
from rollmesh.models.layout import Layout, Tensors
from rollmesh.models.lora import AdapterLayout, load_base, plain_weights, save_adapter
from rollmesh.models.old_checkpoints import upgraded
from rollmesh.models.weights import CHUNK_BYTES, Chunk, exactly, from_chunk, to_chunks

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM makes room for


def why_fixed(folder: str) -> str | None:
    """Why vLLM cannot be given other weights than those in this folder."""
    if packed := packed_format(AutoConfig.from_pretrained(folder)):
        return f"vLLM keeps the weights in {packed}, which cannot hold an update"
    if name := Layout(folder).first_unwritable():
        return f"vLLM reads the names in the model's files, and {name} has no tensor of its own there"
    return None


class VllmWeights:
    """Made before the engine, whose `arguments` depend on it. Requests name `lora`, the adapter that vLLM now holds.

    Where experts have adapters, all adapters are merged into the base at each load: vLLM's own kernels for that exist
    only on GPUs. In bfloat16 the sum is rounded, which the importance weights make up for.

    A `blank` engine holds no model's weights: it has started with random ones, or has discarded them to sleep.
    """

    def __init__(self, model: ModelInfo, dtype: torch.dtype, device: torch.device, sleeps: bool = False) -> None:
        self._model, self._dtype, self._sleeps = model, dtype, sleeps
        self._adapter = AdapterLayout(model.local_folder(), model.adapter) if model.adapter else None
        # On CPUs, vLLM cannot run a mixture of experts with LoRA turned on, whichever layers have adapters.
        adapter = self._adapter
        self._merges = bool(adapter and (adapter.on_experts or (adapter.has_experts and device.type == "cpu")))
        self._rounded: Mapping[str, torch.Tensor] = {}
        if model.adapter and model.adapter.quantization != "none":
            # vLLM would round the weights in its own way, and only on CUDA. It gets the learner's, written out.
            base = load_base(model.local_folder(), dtype, model.adapter, device)
            rounded = ((name, value.cpu()) for name, value in plain_weights(base, rounded_only=True))
            self._rounded = SpilledTensors(rounded) if sleeps else dict(rounded)
            del base
            torch.cuda.empty_cache()
        # From random weights, a tensor or a packed copy that a load misses spoils the first reply, in any dtype.
        # From the model's own it would only lag behind, by less than bfloat16's rounding for many steps.
        self.blank = model.trained and (self._merges or not self._adapter) and not self._layout.untied
        self.lora: Any = None
        self._lora_ids = itertools.count(1)

    @property
    def arguments(self) -> dict[str, Any]:
        if self._adapter is None or self._merges:
            return {}
        return {"enable_lora": True, "max_lora_rank": next(rank for rank in _RANKS if rank >= self._adapter.rank)}

    @cached_property
    def can_come_back(self) -> bool:
        """Whether a load puts back every parameter, so that a sleep need keep none."""
        if self._engine.vllm_config.quant_config:  # quantizing adds parameters that no load is known to reach
            return False
        return not why_fixed(self._model.local_folder())

    def start(self, engine: Any) -> None:
        self._engine = engine
        if self._rounded and not self.blank:
            self.load_base()
        if not (self._merges or self._sleeps):
            self._rounded = {}

    def load_base(self) -> None:
        self._remove_adapter()
        self._replace(self._base_with({}))
        self.blank = False

    def load(self, chunks: Iterable[Chunk]) -> None:
        layout, adapter, chunks = self._layout, self._adapter, upgraded(chunks, self._model.local_folder())
        if adapter is None:
            tensors = (pair for chunk in exactly(layout.names, chunks) for pair in from_chunk(chunk))
            self._replace((name, layout.stored(name, tensor)) for name, tensor in tensors)
        else:
            whole = list(exactly(adapter.names, chunks, all_or_none=adapter.on_experts))
            if self._merges:
                self._replace(self._base_with(dict(pair for chunk in whole for pair in from_chunk(chunk))))
            else:
                if self.blank:
                    self.load_base()
                self._add_adapter(whole)
        self.blank = False

    @cached_property
    def _layout(self) -> Layout:
        """Not needed to evaluate a model as it is, in whatever format vLLM reads."""
        if reason := why_fixed(self._model.local_folder()):  # a served engine learns late that it gets weights
            raise _refusal(reason)
        return Layout(self._model.local_folder())

    def _base_with(self, adapters: Tensors) -> Iterator[tuple[str, Tensors]]:
        layout = self._layout
        for name in layout.names:
            if name in self._rounded:
                parts = layout.stored(name, self._rounded[name])
            else:
                parts = {key: layout.read(key).to(self._dtype) for key in layout.keys(name)}
            if self._adapter and (change := self._adapter.change(name, adapters)) is not None:
                parts = {key: (parts[key] + part).to(self._dtype) for key, part in layout.stored(name, change).items()}
            yield name, parts

    def _replace(self, parameters: Iterable[tuple[str, Tensors]]) -> None:
        """Each load is a whole model's files: vLLM leaves undefined what a load omits from a layer that it touches."""
        layout, call = self._layout, self._engine.collective_rpc
        others = ((key, {key: layout.read(key)}) for key in layout.other_keys)
        optional = {*layout.other_keys, *(() if self._model.image_token else layout.unused)}
        ignored: list[str] = []
        call("begin_load")
        try:
            for batch in _batches(itertools.chain(parameters, others)):
                taken = set().union(*call("load_tensors", args=(batch,)))  # a worker may hold only some experts
                ignored += [name for name in batch if name not in taken and name not in optional]
        finally:
            stale = sorted(itertools.chain(*call("end_load")))
        if ignored:
            raise _refusal(f"vLLM did not take {len(ignored)} of the published tensors, such as {ignored[0]}")
        if stale:
            raise _refusal(f"the new weights did not reach {len(stale)} of vLLM's tensors, such as {stale[0]}")

    def _add_adapter(self, chunks: list[Chunk]) -> None:
        """Each version is a new adapter to vLLM, which reads the folder once, when it is added."""
        from vllm.lora.request import LoRARequest

        assert self._model.adapter
        self._remove_adapter()
        renamed = [{self._stored_name(name): array for name, array in chunk.items()} for chunk in chunks]
        with tempfile.TemporaryDirectory(prefix="rollmesh-adapter-") as folder:
            save_adapter(Path(folder), self._model.local_folder(), self._model.adapter, renamed)
            number = next(self._lora_ids)
            self.lora = LoRARequest(f"adapter-{number}", number, folder)
            try:
                self._engine.add_lora(self.lora)
            except ValueError as error:
                raise _refusal(f"vLLM refuses the adapter ({str(error)[:300]})") from error
        if unused := sorted(itertools.chain(*self._engine.collective_rpc("unused_adapters", args=(number,)))):
            raise _refusal(f"{len(unused)} of the adapters match no layer in vLLM, such as {unused[0]}")

    def _remove_adapter(self) -> None:
        if self.lora:
            self._engine.remove_lora(self.lora.lora_int_id)
            self.lora = None

    def _stored_name(self, name: str) -> str:
        layer, mark, rest = name.partition(".lora_")
        return self._layout.keys(f"{layer}.weight")[0].removesuffix(".weight") + mark + rest


def _batches(parameters: Iterable[tuple[str, Tensors]]) -> Iterator[dict[str, Chunk]]:
    batch: dict[str, Chunk] = {}
    size = 0
    for name, parts in parameters:
        batch[name] = next(to_chunks(parts.items(), limit=sys.maxsize))
        size += sum(part.nbytes for part in parts.values())
        if size >= CHUNK_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _refusal(finding: str) -> Disagreement:
    return Disagreement(f"{finding}, so it would not sample the learner's policy. Set engine.name=transformers")
