"""Tiny random vision models with their real processors, pictures for them, and their stock forward pass."""

import itertools
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollmesh.config.schema import Images
from rollmesh.harness.images import prepare_image
from rollmesh.models.image_processor import decoded
from rollmesh.models.info import VISION_MODELS, load_pretrained
from tests.support.models import SIZES, make_tokenizer

KINDS = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "qwen3_vl_moe", "qwen3_5_moe"]
IMAGE = 320  # the id that stands for an image in a context, the first after the tokenizer's own
_GEMMA_MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_QWEN_MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_IDS = {f"{name}_token_id": IMAGE + at for at, name in enumerate(["image", "video", "vision_start", "vision_end"])}
_SPECIALS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
    "gemma3": list(_GEMMA_MARKS.values()),
}
_PLACES = {"idefics3": "<image>", "gemma3": "<start_of_image>"}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.get('text', 'PLACE') }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed, size=(64, 64)):
    return prepare_image(np.random.RandomState(seed).randint(0, 256, (*size[::-1], 3), dtype=np.uint8), Images())


def make_vision_model(folder, kind, **settings):
    """`settings` go to the language model's config."""
    backend = make_tokenizer()
    backend.add_tokens([f"<unused{number}>" for number in range(IMAGE - backend.get_vocab_size())])
    backend.add_special_tokens(_SPECIALS.get(kind, _QWEN_MARKS))
    named = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    if kind == "gemma3":
        backend.add_tokens(["\n" * count for count in range(1, 7)])
        named["extra_special_tokens"] = _GEMMA_MARKS
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": None}
    text = {**SIZES, **ids, **settings}
    make = {"idefics3": _idefics, "qwen2_5_vl": _qwen, "gemma3": _gemma}.get(kind)
    config, processor = make(text, tokenizer) if make else _qwen3(kind, text, tokenizer)
    place = _PLACES.get(kind, "<|vision_start|><|image_pad|><|vision_end|>")
    processor.chat_template = _TEMPLATE.replace("PLACE", place)
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if kind == "gemma3":  # it starts at zero, where no picture would matter
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    _as_published(Path(folder) / "model.safetensors", kind)
    return str(folder)


def _as_published(file, kind):
    """The published files have names, and tensors, that a model made from its config does not write."""
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    if kind == "gemma3":
        for part, inner in {"vision_tower.": "vision_model.", "language_model.": "model."}.items():
            for name in [name for name in tensors if name.startswith(part) and not name.startswith(part + inner)]:
                tensors[part + inner + name.removeprefix(part)] = tensors.pop(name)
    if kind.startswith("qwen3_5"):  # of the layer that drafts further tokens, which Transformers does not load
        tensors["mtp.fc.weight"] = torch.randn(SIZES["hidden_size"], 2 * SIZES["hidden_size"])
    save_file(tensors, file, {"format": "pt"})


def _idefics(text, tokenizer):
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config={**text, "model_type": "llama"},
        vision_config={**tower, "image_size": 64, "patch_size": 8, "initializer_range": 0.1},
        image_token_id=IMAGE,
        pad_token_id=None,
        scale_factor=2,
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)


def _qwen(text, tokenizer):
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, "rope_parameters": rotary},
        vision_config={**tower, "fullatt_block_indexes": [1], "initializer_range": 0.1},
        **_QWEN_IDS,
    )
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    return config, transformers.Qwen2_5_VLProcessor(images, tokenizer, videos)


def _qwen3(kind, text, tokenizer):
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    tower = {"depth": 3, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    tower |= {"num_position_embeddings": 16, "initializer_range": 0.1}
    if kind.startswith("qwen3_vl"):
        own = {"num_hidden_layers": 3, "rope_parameters": {**rotary, "mrope_section": [6, 5, 5]}}
        tower["deepstack_visual_indexes"] = [0, 1]
    else:
        own = {
            "rope_parameters": {**rotary, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 128,  # as published; vLLM has no CPU kernel for 32
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
        }
        tower["deepstack_visual_indexes"] = []
    if kind.endswith("_moe"):
        own |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    if kind == "qwen3_5_moe":
        own["shared_expert_intermediate_size"] = 64
    config = transformers.AutoConfig.for_model(kind, text_config={**text, **own}, vision_config=tower, **_QWEN_IDS)
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 512**2})
    return config, transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())


def _gemma(text, tokenizer):
    own = {"query_pre_attn_scalar": 32, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**own, **text},
        vision_config={**tower, "image_size": 64, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{name}_index": IMAGE + at for at, name in enumerate(_GEMMA_MARKS)},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)


def load_eager(folder):
    """The stock model with its attention written out, which is the one that drops nothing."""
    return load_pretrained(folder, torch.float32, attn_implementation="eager")


@cache
def _processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


def stock_inputs(model, context, sampled, images, **options):
    """The model's inputs as its own processor lays them out, one whole sequence at a time."""
    processor, kind = _processor(model.name_or_path), model.config.model_type
    options = {**VISION_MODELS[kind], **options, "return_tensors": "pt"}
    pictures = [decoded(image) for image in images]
    waiting, ids = iter(pictures), []
    # Gemma's processor writes newlines around an image, so it gets those of the context along with it.
    newlines = {one for one in set(context) if kind == "gemma3" and one > IMAGE and processor.decode([one]).isspace()}
    for _, group in itertools.groupby(context, {IMAGE, *newlines}.__contains__):
        run = list(group)
        if IMAGE in run:
            shown = list(itertools.islice(waiting, run.count(IMAGE)))
            run = processor(text=[processor.decode(run)], images=shown, **options)["input_ids"][0].tolist()
        ids += run
    inputs = dict(processor(text=[processor.image_token * len(images)], images=pictures, **options))
    inputs |= {"input_ids": torch.tensor([[*ids, *sampled]]), "attention_mask": None}
    if kind != "idefics3":
        types = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        inputs[types] = (inputs["input_ids"] == model.config.image_token_id).int()
    return inputs
