"""Shallow versions of a model, which are quick to count."""

import copy
from typing import Any

_LEAST = 3  # while a layer runs, FSDP fetches the next and sends the gradient of the last
_IRREGULAR = "num_kv_shared_layers", "hidden_size_per_layer_input", "mlp_only_layers"


def few_layers(config: Any) -> tuple[int, int] | None:
    """Two depths that differ by one period of the model's layers; None if those have none, or are few."""
    text = config.get_text_config()
    depth = text.num_hidden_layers
    if any(getattr(text, name, None) for name in _IRREGULAR):
        return None
    dense = getattr(text, "first_k_dense_replace", None) or 0
    kinds = list(zip(*_by_layer(text).values(), strict=True))[dense:]
    period = next(step for step in range(1, depth + 1) if kinds[step:] == kinds[:-step])
    period *= getattr(text, "decoder_sparse_step", None) or 1
    deepstack = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ())
    least = dense + max(_LEAST, period, len(deepstack))
    least += (depth - least) % period
    return (least, least + period) if 2 * least + period < depth else None


def with_layers(config: Any, depth: int) -> Any:
    """The model's first layers. Its weights are plain numbers, as the learner holds them."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name, values in _by_layer(text).items():
        setattr(text, name, values[:depth])
    text.num_hidden_layers = depth
    vars(config).pop("quantization_config", None)
    if config.model_type == "qwen2_5_vl":  # one window holds as much as many, and Transformers attends to each in turn
        config.vision_config.window_size *= 32
    return config


def _by_layer(config: Any) -> dict[str, list[Any]]:
    depth = config.num_hidden_layers
    return {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == depth > 4}
