"""What a model's config says of its size."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from rollmesh.config.schema import Adapter
from rollmesh.models.info import empty_model
from rollmesh.models.targets import adapter_parameters, lora_targets
from rollmesh.models.tower import tower_names

NF4_BYTES = 4.5 / 8  # with the scale of each block of 64
_RECURRENT = {"linear_attention", "mamba", "conv"}


@dataclass(frozen=True)
class Shape:
    """Counts of parameters: in the `tower`, the blocks' `linear` layers, the `adapters` and the `largest` tensor."""

    parameters: int
    tower: int
    linear: int
    adapters: int
    largest: int
    text: Any
    packed: bool  # whether its files are quantized

    @property
    def recurrent(self) -> bool:
        return bool({*_RECURRENT, "hybrid"} & set(getattr(self.text, "layer_types", None) or ()))

    def cached(self, tokens: int) -> int:
        """The numbers in the KV cache of a sequence. The state of a recurrent layer is small, and left out."""
        text = self.text
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        width = 2 * heads * (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
        kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
        window = getattr(text, "sliding_window", None) or tokens
        lengths = {"sliding_attention": min(window, tokens), **dict.fromkeys(_RECURRENT, 0)}
        return width * sum(lengths.get(kind, tokens) for kind in kinds)

    def activations(self, tokens: int) -> int:
        """The numbers that one layer holds at once, without gradients."""
        text = self.text
        inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        if active := getattr(text, "num_experts_per_tok", None):
            inner = active * (getattr(text, "moe_intermediate_size", None) or inner)
        return tokens * (3 * inner + 6 * text.hidden_size)


@cache
def shape_of(folder: str, adapter: Adapter | None) -> Shape:
    model = empty_model(folder)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    linear = adapters = 0
    if adapter:
        linear = sum(sizes[f"{name}.weight"] for name in lora_targets(model, None))
        adapters = adapter_parameters(model, adapter.rank, adapter.targets)
    tower = sum(sizes[name] for name in tower_names(model))
    text, packed = model.config.get_text_config(), bool(getattr(model.config, "quantization_config", None))
    return Shape(sum(sizes.values()), tower, linear, adapters, max(sizes.values()), text, packed)
