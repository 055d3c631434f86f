"""LoRA and 4-bit base weights. Sampler, learner and export all load the model here, and so hold the same one."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from rollmesh.config.schema import Adapter
from rollmesh.models.info import empty_model, load_pretrained
from rollmesh.models.skeleton import replace_parameters
from rollmesh.models.targets import expert_targets, lora_targets
from rollmesh.models.weights import Chunk, from_chunk, is_quantized


def load_policy(folder: str, dtype: torch.dtype, adapter: Adapter | None, device: torch.device) -> Any:
    """With an adapter, only that is trainable, and it starts as no change. `device` is where 4-bit weights are made."""
    if adapter is None:
        return load_pretrained(folder, dtype)
    return add_adapter(load_base(folder, dtype, adapter, device), folder, adapter, device)


def add_adapter(model: Any, folder: str, adapter: Adapter, device: torch.device) -> Any:
    from peft import inject_adapter_in_model

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)  # every worker must start from the same adapter
        return inject_adapter_in_model(_lora_config(folder, adapter), model).eval()


def add_unset_adapter(model: Any, folder: str, adapter: Adapter, device: torch.device) -> None:
    """For a model whose memory is only counted."""
    from peft import inject_adapter_in_model

    with torch.device("meta"):
        inject_adapter_in_model(_lora_config(folder, adapter), model).eval()
    replace_parameters(model, lambda _, old: torch.empty_like(old, device=device) if old.is_meta else None)


def unset_4bit_layers(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Give a model whose memory is only counted the layers that `load_base` makes."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name in lora_targets(model, None):
        plain = model.get_submodule(name)
        shape = plain.weight.shape if isinstance(plain, torch.nn.Linear) else plain.weight.shape[::-1]
        layer = Linear4bit(shape[1], shape[0], False, dtype, compress_statistics=False, quant_type="nf4", device="meta")
        unset = torch.empty(shape, dtype=dtype, device=device)
        layer.weight = Params4bit(unset, False, compress_statistics=False, quant_type="nf4", module=layer).to(device)
        layer.bias = plain.bias
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True  # PEFT looks for it
    _keep_backward(model)


def load_base(folder: str, dtype: torch.dtype, adapter: Adapter, device: torch.device) -> Any:
    if adapter.quantization == "none":
        return load_pretrained(folder, dtype)
    from transformers import BitsAndBytesConfig

    shape = empty_model(folder)
    inside = set(lora_targets(shape, None))
    outside = [
        name for name, module in shape.named_modules() if isinstance(module, torch.nn.Linear) and name not in inside
    ]
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=outside
    )
    model = load_pretrained(folder, dtype, quantization_config=settings, device_map={"": device})
    _keep_backward(model)
    return model


def _keep_backward(model: Any) -> None:
    """On some CPUs the first pass without gradients repacks 4-bit weights for a bfloat16 kernel with no backward."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


def load_mergeable(folder: str, adapter: Adapter) -> Any:
    """A PEFT model in float32: the numbers that `load_policy` computes with, in plain layers."""
    from peft import get_peft_model

    model = load_pretrained(folder, torch.float32)
    if adapter.quantization != "none":
        for name, value in plain_weights(load_base(folder, torch.float32, adapter, torch.device("cpu"))):
            model.get_parameter(name).data.copy_(value)
    return get_peft_model(model, _lora_config(folder, adapter))


class AdapterLayout:
    """A model's adapters, without their values. `names` are those of their tensors.

    A checkpoint of format 1 may hold none of those `on_experts`, which then change nothing.
    """

    def __init__(self, folder: str, adapter: Adapter) -> None:
        from peft import inject_adapter_in_model

        self.rank, self._scale = adapter.rank, adapter.alpha / adapter.rank
        model = empty_model(folder)
        self.has_experts = bool(expert_targets(model, None))
        with torch.device("meta"):
            inject_adapter_in_model(_lora_config(folder, adapter), model)
        self.names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self.on_experts = expert_adapters(model)
        self._layers = {
            f"{prefix.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": (prefix, layer)
            for prefix, layer in model.named_modules()
            if hasattr(layer, "lora_A")
        }

    def change(self, parameter: str, adapters: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """What these adapters add to a parameter of the base, in float32."""
        prefix, layer = self._layers.get(parameter, ("", None))
        if layer is None or f"{prefix}.lora_A.default.weight" not in adapters:
            return None
        down, up = (adapters[f"{prefix}.lora_{part}.default.weight"].float() for part in "AB")
        if not hasattr(layer, "parameter_name"):
            return self._scale * up @ down
        # PEFT stacks the experts' first factors one after the other, and interleaves their second ones.
        change = self._scale * up.unflatten(1, (self.rank, -1)).permute(2, 0, 1) @ down.unflatten(0, (-1, self.rank))
        return change.mT if getattr(layer.get_base_layer(), "is_transposed", False) else change


def expert_adapters(model: Any) -> set[str]:
    """The names of the tensors that adapt a model's experts."""
    return {
        f"{prefix}.lora_{part}.default.weight"
        for prefix, layer in model.named_modules()
        if hasattr(layer, "lora_A") and hasattr(layer, "parameter_name")
        for part in "AB"
    }


def plain_weights(model: Any, rounded_only: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """A base model's weights, with the 4-bit ones written out as the numbers that they stand for."""
    for name, weight in model.named_parameters():
        if is_quantized(weight):
            from bitsandbytes.functional import dequantize_4bit

            yield name, dequantize_4bit(weight.data, weight.quant_state)
        elif not rounded_only:
            yield name, weight.data


def save_adapter(out: Path, folder: str, adapter: Adapter, chunks: Iterable[Chunk], base: str | None = None) -> None:
    """Write PEFT's adapter folder, which vLLM reads too. `base` is the name that it gives for the model."""
    tensors = {
        f"base_model.model.{name.removesuffix('.default.weight')}.weight": value.clone()
        for chunk in chunks
        for name, value in from_chunk(chunk)
    }
    config = _lora_config(folder, adapter)
    config.base_model_name_or_path = base
    experts = tuple(f"{name.rpartition('.')[0]}.lora_" for name in config.target_parameters or ())
    if not any(name.removeprefix("base_model.model.").startswith(experts) for name in tensors):
        config.target_parameters = None
    config.save_pretrained(str(out))
    save_file(tensors, out / "adapter_model.safetensors")


def _lora_config(folder: str, adapter: Adapter) -> Any:
    from peft import LoraConfig

    layers, experts = map(list, _targets(folder, adapter.targets))
    return LoraConfig(
        r=adapter.rank, lora_alpha=adapter.alpha, target_modules=layers, target_parameters=experts or None
    )


@cache
def _targets(folder: str, wanted: tuple[str, ...] | None) -> tuple[list[str], list[str]]:
    """Finding them builds the model's layers, and vLLM takes a new adapter at every step."""
    model = empty_model(folder)
    return lora_targets(model, wanted), expert_targets(model, wanted)
