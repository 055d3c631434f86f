"""The private parts of Transformers that rollmesh uses.

`tests/models/test_transformers_compat.py` fails when one changes.
"""

import copy
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from jinja2 import Template


def chat_template_compiler() -> Callable[[str], "Template"]:
    """Compiles with the filters and the sandbox of `apply_chat_template`, and caches the result."""
    # It takes a second to import, which a command that refuses its input should not wait for.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template


def block_class_names(model: Any) -> set[str]:
    """The classes of the model's repeated blocks, such as "LlamaDecoderLayer"."""
    return set(model._no_split_modules or ())


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """Takes effect in every model that holds this config, at its next forward pass."""
    config._attn_implementation = name


def loaded_names(model: Any, keys: Sequence[str]) -> dict[str, tuple[str, bool]]:
    """The name that `from_pretrained` gives each of these keys of a model's files, and whether it reshapes the tensor.

    The model is left to remember the conversions, as a loaded one does.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    names = {}
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        names[key] = (key, False) if name not in state and key in state else (name, pattern is not None)
    model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
    return names


def converted_rows(
    model: Any, name: str, keys: Sequence[str], read: Callable[[str], "torch.Tensor"], rows: slice
) -> "torch.Tensor":
    """Rows of the tensor that `from_pretrained` makes of these keys, after `loaded_names`.

    Where it stacks a tensor for each expert, only those of the experts in `rows` are read.
    """
    from transformers import core_model_loading as loading

    renamings = [one for one in model._weight_conversions if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in model._weight_conversions if isinstance(one, loading.WeightConverter)]
    sources: dict[str, list[str]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        sources.setdefault(loading.rename_source_key(key, renamings, converters)[1], []).append(key)
    converter = copy.deepcopy(next(one for one in reversed(converters) if sources.keys() <= set(one.source_patterns)))
    first, *later = converter.operations
    stacks = isinstance(first, loading.MergeModulelist) and first.dim == 0
    stacks = stacks and all(isinstance(one, loading.Concatenate) and one.dim > 0 for one in later)
    for pattern, own in sources.items():
        for key in own[rows] if stacks else own:
            converter.add_tensor(name, key, pattern, read(key))
    tensor = converter.convert(name, model=model, config=model.config)[name]
    tensor = tensor[0] if isinstance(tensor, list) else tensor
    return tensor if stacks else tensor[rows]


def kept_in_float32(model: Any, dtype: "torch.dtype") -> set[str]:
    """The tensors that `from_pretrained` reads as float32 when it is asked for `dtype`."""
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    return {name for name in model.state_dict() if any(re.search(pattern, name) for pattern in patterns)}


def stored_form(model: Any, name: str, tensor: "torch.Tensor") -> dict[str, "torch.Tensor"]:
    """What `save_pretrained` would write for one parameter, after `loaded_names`."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, {name: tensor})


def forget_conversions(model: Any) -> None:
    """`save_pretrained` then writes the usual form of the architecture, and not the one that the model came from."""
    model._weight_conversions = None
