"""Tiny random vision models with their real processors, pictures for them, and their stock forward pass."""

from functools import cache

import numpy as np
import torch
import transformers

from rollmesh.config.schema import Images
from rollmesh.harness.images import prepare_image
from rollmesh.models.image_processor import decoded
from rollmesh.models.info import VISION_MODELS
from tests.support.models import SIZES, make_tokenizer

KINDS = ["idefics3", "qwen2_5_vl"]
IMAGE = 320  # the id of the image token, the first after the tokenizer's own
_SPECIALS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
    "qwen2_5_vl": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
}
_PLACES = {"idefics3": "<image>", "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>"}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}{{ part.get('text', 'PLACE') }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed, size=(64, 64)):
    return prepare_image(np.random.RandomState(seed).randint(0, 256, (*size[::-1], 3), dtype=np.uint8), Images())


def make_vision_model(folder, kind):
    backend = make_tokenizer()
    backend.add_tokens([f"<unused{number}>" for number in range(IMAGE - backend.get_vocab_size())])
    backend.add_special_tokens(_SPECIALS[kind])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>"
    )
    text = {**SIZES, "vocab_size": len(tokenizer), "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": None}
    config, processor = (_idefics if kind == "idefics3" else _qwen)(text, tokenizer)
    processor.chat_template = _TEMPLATE.replace("PLACE", _PLACES[kind])
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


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
    ids = dict(zip(["image", "video", "vision_start", "vision_end"], range(IMAGE, IMAGE + 4), strict=True))
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, "rope_parameters": rotary},
        vision_config={**tower, "fullatt_block_indexes": [1], "initializer_range": 0.1},
        **{f"{name}_token_id": number for name, number in ids.items()},
    )
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    return config, transformers.Qwen2_5_VLProcessor(images, tokenizer, videos)


@cache
def _processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


def stock_inputs(model, context, sampled, images, **options):
    """The model's inputs as its own processor lays them out, one whole sequence at a time."""
    processor, kind = _processor(model.name_or_path), model.config.model_type
    options = {**VISION_MODELS[kind], **options, "return_tensors": "pt"}
    pictures = [decoded(image) for image in images]
    spans = iter([processor(text=[processor.image_token], images=[one], **options)["input_ids"][0] for one in pictures])
    ids = [token for one in context for token in (next(spans).tolist() if one == IMAGE else [one])]
    inputs = dict(processor(text=[processor.image_token * len(images)], images=pictures, **options))
    inputs |= {"input_ids": torch.tensor([[*ids, *sampled]]), "attention_mask": None}
    if kind != "idefics3":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    return inputs
