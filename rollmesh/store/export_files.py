"""Gives an export its base's tokenizer, processor and generation settings, changed where the run changed them.

They are copied, since Transformers reads files that it refuses to write.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollmesh.config.schema import ModelConfig
from rollmesh.models.info import VISION_MODELS, inspect_model

# By name, because a base's folder may hold anything else too, and an export may be published.
_COPIED = [
    "generation_config.json",
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    "*processor_config.json",
]


def write_files(base: Path, out: Path, processor_kwargs: Mapping[str, Any], settings: ModelConfig | None) -> None:
    for path in (path for pattern in _COPIED for path in base.glob(pattern) if path.is_file()):
        target = out / path.relative_to(base)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    model_type = json.loads((base / "config.json").read_bytes()).get("model_type")
    if model_type in VISION_MODELS and (options := {**VISION_MODELS[model_type], **processor_kwargs}):
        _write_processor(base, out, options)
    if settings:
        _write_chat_settings(base, out, settings)


def _write_chat_settings(base: Path, out: Path, settings: ModelConfig) -> None:
    # A processor that was written has put its own template in the place of the tokenizer's.
    has_template = settings.chat_template or settings.chat_template_kwargs or settings.processor_kwargs
    if not has_template and settings.stop_tokens is None:
        return
    model = inspect_model(settings.model_copy(update={"path": str(base), "lora_rank": 0, "quantization": "none"}))
    if has_template:
        template = _with_defaults(model.template, settings.chat_template_kwargs)
        (out / "chat_template.jinja").write_text(template, encoding="utf-8")
        (out / "chat_template.json").unlink(missing_ok=True)  # a processor would prefer it
        shutil.rmtree(out / "additional_chat_templates", ignore_errors=True)
    if settings.stop_tokens is not None or settings.chat_template:  # another template ends replies in another way
        file = out / "generation_config.json"
        generation = json.loads(file.read_bytes()) if file.exists() else {}
        generation.pop("_from_model_config", None)  # with it, readers may go back to the config's stop tokens
        file.write_text(json.dumps(generation | {"eos_token_id": model.stop_ids}, indent=2) + "\n")


def _write_processor(base: Path, out: Path, options: Mapping[str, Any]) -> None:
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(base, **options)
    processor.save_pretrained(out)
    processor.image_processor.save_pretrained(out)  # the older file, which some readers still go by


def _with_defaults(template: str, variables: Mapping[str, Any]) -> str:
    """A template in which these variables have these values, unless the caller gives others."""
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!a} %}}{{%- endif %}}\n"
        for name, value in variables.items()
        if name.isidentifier()
    ]
    return "".join(lines) + template
