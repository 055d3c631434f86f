"""The dimensions of published language models, for models without weights or with random ones."""

from typing import Any

from transformers import AutoConfig

_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()  # noqa: SIM905
_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", (576, 1536, 30, 9, 3, 49152), True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("llama", (960, 2560, 32, 15, 5, 49152), True),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", (896, 4864, 24, 14, 2, 151936), True),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2, 151936), True),
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", (2048, 11008, 36, 16, 2, 151936), True),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", (3584, 18944, 28, 28, 4, 152064), False),
    "Qwen/Qwen2.5-32B-Instruct": ("qwen2", (5120, 27648, 64, 40, 8, 152064), False),
    "Qwen/Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8, 151936), False),
}


def published_config(name: str, **changes: Any) -> Any:
    kind, sizes, tied = _MODELS[name]
    settings = dict(zip(_KEYS, sizes, strict=True)) | {"tie_word_embeddings": tied, "max_position_embeddings": 32768}
    return AutoConfig.for_model(kind, **settings | changes)
