"""Writes a checkpoint as a folder that `from_pretrained` loads."""

import json
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollmesh.config.schema import ModelConfig
from rollmesh.errors import InputError
from rollmesh.models.info import empty_model, load_pretrained, locate_model
from rollmesh.models.old_checkpoints import upgraded
from rollmesh.models.weights import from_chunk
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.export_files import write_files


def export_model(
    checkpoint: Checkpoint,
    out: Path,
    dtype: str = "float32",
    processor_kwargs: Mapping[str, Any] | None = None,
    adapter_only: bool = False,
    settings: ModelConfig | None = None,
) -> None:
    """All but the trained weights comes from the run's `model.path`, as its `model` `settings` changed that.

    A LoRA adapter is merged into the base that it was trained on, or with `adapter_only` written as PEFT's folder.
    """
    base_model = checkpoint.model
    if base_model is None:
        raise InputError(f"{checkpoint.path} is of a dry run, and holds no weights")
    if adapter_only and not checkpoint.adapter:
        raise InputError(f"{checkpoint.path} holds a whole model, and no LoRA adapter")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists; give another --out")
    folder = locate_model(base_model)
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"--out: cannot write to {out.parent}: {error.strerror}") from None

    from rollmesh.models.lora import save_adapter
    from rollmesh.store.export_weights import write_weights

    try:
        if adapter_only and checkpoint.adapter:
            chunks = upgraded(checkpoint.chunks("model"), folder)
            save_adapter(partial, folder, checkpoint.adapter, chunks, base_model)
            _name_base_class(partial / "adapter_config.json", folder)
        else:
            write_weights(_trained(checkpoint, folder, dtype), Path(folder), partial, dtype)
        write_files(Path(folder), partial, processor_kwargs or (settings and settings.processor_kwargs) or {}, settings)
        partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _name_base_class(file: Path, folder: str) -> None:
    """For `AutoPeftModel`. The adapter names its layers as this class does, and a model may load as several."""
    kind = type(empty_model(folder))
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"auto_mapping": mapping}, indent=2) + "\n")


def _trained(checkpoint: Checkpoint, folder: str, dtype: str) -> Any:
    import torch

    from rollmesh.models.lora import expert_adapters, load_mergeable

    adapter = checkpoint.adapter
    wrapped = adapter and load_mergeable(folder, adapter)
    model = wrapped.get_base_model() if wrapped else load_pretrained(folder, getattr(torch, dtype))
    missing = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    other = f"{checkpoint.path} is of another model than {checkpoint.model}"
    for chunk in upgraded(checkpoint.chunks("model"), folder):
        for name, value in from_chunk(chunk):
            if name not in missing or missing[name].shape != value.shape:
                raise InputError(f"{other}: {name} does not fit")
            missing.pop(name).data.copy_(value)
    if missing and missing.keys() != expert_adapters(model):  # which format 1 may lack, and which start as no change
        raise InputError(f"{other}: it lacks {min(missing)}")
    return wrapped.merge_and_unload().to(getattr(torch, dtype)) if wrapped else model
