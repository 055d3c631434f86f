"""The layers of a model that LoRA adapts."""

from collections.abc import Sequence
from typing import Any

from rollmesh.config.explain import nearest
from rollmesh.errors import InputError
from rollmesh.models.transformers_compat import block_class_names

_LINEAR = ("Linear", "Conv1D")  # GPT-2 and its kin use the second


def lora_targets(model: Any, wanted: Sequence[str] | None) -> list[str]:
    """The whole names of the linear layers in the language model's blocks; of those `wanted`, if any are."""
    names = [name for name, module in _in_blocks(model) if type(module).__name__ in _LINEAR]
    known = {name.rpartition(".")[2] for name in names}
    known.update(word for name in expert_targets(model, None) for word in _words_for(name))
    if unknown := set(wanted or ()) - known:
        raise InputError(f"model.lora_targets: the model has no layer {min(unknown)}{nearest(min(unknown), known)}")
    if not names:
        raise InputError("model.lora_rank: found no linear layer in this model's blocks")
    return [name for name in names if name.rpartition(".")[2] in (wanted or known)]


def expert_targets(model: Any, wanted: Sequence[str] | None) -> list[str]:
    """The whole names of the parameters that stack the linear layers of all experts; of those `wanted`, if any are."""
    return [
        f"{prefix}.{name}"
        for prefix, module in _in_blocks(model)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and hasattr(module, "num_experts") and (not wanted or _words_for(name) & set(wanted))
    ]


def _words_for(experts: str) -> set[str]:
    """A model's files and its users know two layers where Transformers fuses them."""
    name = experts.rpartition(".")[2]
    return {name, "gate_proj", "up_proj"} if name == "gate_up_proj" else {name}


def _in_blocks(model: Any) -> list[tuple[str, Any]]:
    decoder, blocks = model.get_decoder(), block_class_names(model)
    inside = {layer for block in decoder.modules() if type(block).__name__ in blocks for layer in block.modules()}
    return [(name, module) for name, module in model.named_modules() if module in inside]


def adapter_parameters(model: Any, rank: int, targets: Any) -> int:
    """How many numbers LoRA adds to the model."""
    layers = (model.get_submodule(name).weight.shape for name in lora_targets(model, targets))
    stacks = (model.get_parameter(name).shape for name in expert_targets(model, targets))
    return rank * (sum(map(sum, layers)) + sum(experts * (rows + columns) for experts, rows, columns in stacks))
