"""Writes a model's weights and config as its base has them, also the parts that Transformers does not load."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from transformers import GenerationConfig

from rollmesh.models.layout import Layout


def write_weights(model: Any, base: Path, out: Path, dtype: str) -> None:
    """`model` was loaded from `base`."""
    config, layout = json.loads((base / "config.json").read_bytes()), Layout(str(base))
    if config.get("quantization_config") or layout.first_unwritable():
        # The base's form cannot hold the trained values, so Transformers writes its own, with a config to match.
        model.generation_config = GenerationConfig()  # it may refuse to write the base's, which is copied later
        model.save_pretrained(out)
        (out / "generation_config.json").unlink(missing_ok=True)
        return
    tensors = {key: layout.read(key) for key in layout.other_keys}
    for name in layout.names:
        stored = layout.stored(name, model.get_parameter(name).data)
        # Safetensors refuses tensors that share memory, as tied ones and the slices of stacked experts do.
        tensors |= {
            key: value.clone(memory_format=torch.contiguous_format) if len(stored) > 1 else value.contiguous()
            for key, value in stored.items()
        }
    save_torch_state_dict(tensors, out)
    _set_dtype(config, dtype)
    (out / "config.json").write_text(json.dumps(config | {"dtype": dtype}, indent=2) + "\n")


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = dtype
        elif isinstance(value, dict):
            _set_dtype(value, dtype)
