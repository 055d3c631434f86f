"""Folders with the config of a published model, and no weights."""

from pathlib import Path

import transformers

from benchmarks.sizes import published_config
from tests.support.vision import make_vision_model

_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 2048}


def config_folder(folder, name, **changes):
    if name != "Qwen/Qwen2.5-VL-3B-Instruct":
        published_config(name, **changes).save_pretrained(folder)
        return str(folder)
    tiny = transformers.AutoConfig.from_pretrained(make_vision_model(folder, "qwen2_5_vl"))
    Path(folder, "model.safetensors").unlink()
    text = published_config("Qwen/Qwen2.5-3B-Instruct").to_diff_dict()
    del text["model_type"]
    text |= {
        "eos_token_id": 1,
        "bos_token_id": 0,
        "rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    }
    ids = {key: value for key, value in tiny.to_dict().items() if key.endswith("_token_id")}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=_TOWER, tie_word_embeddings=True, **ids)
    config.save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor.size["longest_edge"] = 12845056
    processor.save_pretrained(folder)
    return str(folder)
