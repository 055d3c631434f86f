"""Qwen3.5 was once loaded as its language model alone. Checkpoints of that time have other names, and no tower."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import safe_open

from rollmesh.models.weights import Chunk, to_chunks

_ONCE_WITHOUT_TOWER = {"qwen3_5", "qwen3_5_moe"}
_OLD_PREFIX = re.compile(r"^(critic\.)?model\.(?=(layers|embed_tokens|norm)\.)")


def current_name(name: str) -> str:
    """What a tensor of the language model is called inside the whole model."""
    return _OLD_PREFIX.sub(r"\g<0>language_model.", name)


def upgraded(chunks: Iterable[Chunk], folder: str) -> Iterator[Chunk]:
    """Weights for the model in `folder`. Old ones are renamed and, unless they are an adapter, get the base's tower."""
    if json.loads((Path(folder) / "config.json").read_bytes()).get("model_type") not in _ONCE_WITHOUT_TOWER:
        yield from chunks
        return
    lacks_tower = False
    for chunk in chunks:
        lacks_tower |= "model.embed_tokens.weight" in chunk
        yield {current_name(name): value for name, value in chunk.items()}
    for path in sorted(Path(folder).glob("*.safetensors")) if lacks_tower else ():
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith("model.visual.")]  # noqa: SIM118
            yield from to_chunks((name, file.get_tensor(name).float()) for name in names)
