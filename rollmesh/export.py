"""Writes a checkpoint as a folder that `from_pretrained` loads."""

import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.models import VISION_MODELS, load_pretrained, locate_model
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.weights import from_chunk


def export_model(
    checkpoint: Checkpoint, out: Path, dtype: str = "float32", processor_kwargs: Mapping[str, Any] | None = None
) -> None:
    """Every weight comes from the checkpoint; the architecture and the tokenizer, from the run's `model.path`."""
    base_model = checkpoint.model
    if base_model is None:
        raise InputError(f"{checkpoint.path} is of a dry run, and holds no weights")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists; give another --out")
    folder = locate_model(base_model)
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"--out: cannot write to {out.parent}: {error.strerror}") from None

    import torch
    from transformers import AutoProcessor, AutoTokenizer

    try:
        model = load_pretrained(folder, getattr(torch, dtype))
        missing = dict(model.named_parameters())
        for chunk in checkpoint.chunks("model"):
            for name, value in from_chunk(chunk):
                if name not in missing or missing[name].shape != value.shape:
                    raise InputError(f"{checkpoint.path} is of another model than {base_model}: {name} does not fit")
                missing.pop(name).data.copy_(value)
        if missing:
            raise InputError(f"{checkpoint.path} is of another model than {base_model}: it lacks {min(missing)}")
        model.save_pretrained(partial)
        if (defaults := VISION_MODELS.get(model.config.model_type)) is None:
            AutoTokenizer.from_pretrained(folder).save_pretrained(partial)
        else:  # so that the model goes on seeing pictures as it did in training
            AutoProcessor.from_pretrained(folder, **{**defaults, **(processor_kwargs or {})}).save_pretrained(partial)
        partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
