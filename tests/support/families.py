"""A tiny random model of each family, with what sets the family apart, in files that are laid out as its own are."""

import json
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import CHATML, SIZES, make_model, make_tokenizer
from tests.support.vision import make_vision_model

WINDOW = 24
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128}
_UNTIED = {**_GROUPED, "tie_word_embeddings": False}
_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0] * 12, "long_factor": [1.0 + number / 2 for number in range(12)]}


def _text(kind, **settings):
    return partial(make_model, model_type=kind, **settings)


def _gemma4(folder):
    """As the small ones are: towers for pictures and sound, embeddings for each layer, and layers that share keys."""
    marks = {f"{name}_token": f"<|{name}|>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")}
    backend = make_tokenizer()
    # A trained model never samples these marks, which Transformers alone reads as padding. A random one would.
    words = backend.get_vocab_size()
    backend.add_special_tokens([*marks.values(), "<|video|>"])
    named = {"eos_token": "<|im_end|>", "pad_token": "<|im_start|>", "extra_special_tokens": marks}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, **named)
    parts = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4ImageProcessor()
    processor = transformers.Gemma4Processor(*parts, tokenizer, transformers.Gemma4VideoProcessor(), CHATML)
    processor.save_pretrained(folder)
    text = {**SIZES, **_GROUPED, **_WINDOWED, "vocab_size": words, "eos_token_id": 1, "bos_token_id": 0}
    text |= {"num_hidden_layers": 4, "layer_types": 2 * _WINDOWED["layer_types"], "num_kv_shared_layers": 2}
    text |= {"vocab_size_per_layer_input": words, "hidden_size_per_layer_input": 32, "global_head_dim": 64}
    tower = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {f"{name}_token_id": backend.token_to_id(f"<|{name}|>") for name in ("image", "boi", "eoi", "audio", "video")}
    config = transformers.Gemma4Config(
        text_config=text | {"final_logit_softcapping": 5.0, "use_double_wide_mlp": True},
        vision_config=tower | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32},
        audio_config=tower | {"output_proj_dims": 64, "subsampling_conv_channels": [128, 8]},
        **ids,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


FAMILIES = {
    "Llama 3": _text("llama", **_UNTIED, rope_parameters=_LLAMA3),
    "Qwen2.5": _text("qwen2", **_GROUPED),
    "Qwen3": _text("qwen3", **_GROUPED),
    "Qwen3-MoE": _text("qwen3_moe", **_UNTIED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64),
    "Qwen3.5": partial(make_vision_model, kind="qwen3_5"),
    "Qwen2.5-VL": partial(make_vision_model, kind="qwen2_5_vl"),
    "Qwen3-VL": partial(make_vision_model, kind="qwen3_vl"),
    "Gemma 2": _text("gemma2", **_GROUPED, **_WINDOWED, query_pre_attn_scalar=32, attn_logit_softcapping=2.0),
    "Gemma 3": partial(make_vision_model, kind="gemma3"),
    "Gemma 4": _gemma4,
    "Mistral": _text("mistral", **_UNTIED, sliding_window=WINDOW),
    "Mixtral": _text("mixtral", **_UNTIED, num_local_experts=4),
    "GLM-4.5": _text(
        "glm4_moe", **_UNTIED, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, attention_bias=True
    ),
    "gpt-oss": _text("gpt_oss", **_UNTIED, **_WINDOWED, num_local_experts=4, num_experts_per_tok=2),
    "gpt-oss in MXFP4": _text("gpt_oss", **_UNTIED, **_WINDOWED, num_local_experts=4, num_experts_per_tok=2),
    "Phi-4-mini": _text("phi3", **_GROUPED, rope_parameters=_LONGROPE, original_max_position_embeddings=192),
    "OLMo 3": _text("olmo3", **_UNTIED, **_WINDOWED, rope_parameters=_YARN),
    "SmolLM3": _text("smollm3", **_GROUPED, no_rope_layers=[1, 0]),
    "SmolVLM": partial(make_vision_model, kind="idefics3"),
    "Granite 3": _text("granite", **_GROUPED, embedding_multiplier=3.0, logits_scaling=2.0, residual_multiplier=0.5),
    "Granite 4": _text(
        "granitemoehybrid",
        **_GROUPED,
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
        attention_multiplier=0.125,
        num_local_experts=4,
        shared_intermediate_size=64,
        mamba_n_heads=4,
        mamba_d_state=32,
        mamba_chunk_size=32,
    ),
}


def make_family(folder, family):
    """In bfloat16 and in two shards. Biases, norms and sinks are moved off the values at which they do nothing."""
    folder = Path(folder)
    FAMILIES[family](folder)
    config, single = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    noise, tensors = torch.Generator().manual_seed(0), {}
    for key, value in sorted(load_file(single).items()):
        if value.ndim == 1 or key.endswith("_bias"):
            value = value + 0.1 * torch.randn(value.shape, generator=noise)
        tensors[key] = value.bfloat16()
    if family == "Qwen3":  # the small ones tie their output layer, and store it all the same
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if family.endswith("MXFP4"):
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
        tensors = _with_packed_experts(tensors, noise)
    single.unlink()
    files = {key: f"model-0000{1 + 2 * at // len(tensors)}-of-00002.safetensors" for at, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return str(folder)


def _with_packed_experts(tensors, noise):
    """Two values a byte, in blocks of 32 that share a power of two."""
    packed = {}
    for key, value in tensors.items():
        if value.ndim == 3:
            experts, inputs, outputs = value.shape
            blocks = experts, outputs, inputs // 32
            packed[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), generator=noise, dtype=torch.uint8)
            packed[f"{key}_scales"] = torch.full(blocks, 127 - 5, dtype=torch.uint8)
        else:
            packed[key] = value
    return packed
