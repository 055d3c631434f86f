"""The private parts of Transformers that rollmesh uses.

`tests/models/test_transformers_compat.py` fails when one changes.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
