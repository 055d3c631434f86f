"""What it takes to lend one engine to run after run: the terms that they must share, and a way back to the model."""

import hashlib
import json
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from rollmesh.config import load_config
from rollmesh.config.schema import EngineConfig, ModelConfig
from rollmesh.models.info import ModelInfo, load_pretrained
from rollmesh.models.weights import Chunk, to_chunks

_SLICES, _SLICE_BYTES = 1024, 1024


class SharingSettings(Protocol):
    """The slice of the config that decides whether two runs can share an engine."""

    @property
    def model(self) -> ModelConfig: ...
    @property
    def engine(self) -> EngineConfig: ...
    @property
    def dry_run(self) -> bool: ...


def terms_of(config: SharingSettings, model: ModelInfo) -> dict[str, str]:
    """All that decides what an engine makes of a request, but for the weights that it is given later."""
    if config.dry_run:
        return {"model": "none (a dry run)", "engine.replies": json.dumps(config.engine.replies)}
    return {
        "model": model.name,
        "model.dtype": model.dtype,
        "engine.deterministic": json.dumps(config.engine.deterministic),
        "context": str(model.context),
        "LoRA": model.adapter.describe() if model.adapter else "none",
        "list of stop tokens": str(list(model.stop_ids)),
        "model.processor_kwargs": json.dumps(model.processor_kwargs, sort_keys=True),
        "fingerprint of the model's files": _fingerprint(Path(model.folder)),
    }


def settings_of(config: SharingSettings) -> str:
    """The arguments that make a command with default settings meet these terms."""
    if config.dry_run:
        return shlex.join(["engine.name=scripted", f"engine.replies={json.dumps(config.engine.replies)}"])
    ignored = {"chat_template_kwargs", "freeze_vision"}
    own, defaults = (source.model.model_dump(exclude=ignored) for source in (config, load_config()))
    changed = {key: value for key, value in own.items() if value != defaults[key]}
    settings = [f"model.{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in changed.items()]
    return shlex.join(settings + ["engine.deterministic=true"] * config.engine.deterministic)


class BaseWeights:
    """Chunks that undo whatever an engine has loaded: the model's own weights; or, under LoRA, adapters of zeros."""

    def __init__(self, model: ModelInfo, gpu: bool) -> None:
        self._model, self._gpu = model, gpu
        self._adapters: dict[str, tuple[tuple[int, ...], np.dtype]] = {}

    def noting(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """All other weights must pass through here, which is how the adapters' shapes are known."""
        for chunk in chunks:
            self._adapters |= {name: (array.shape, array.dtype) for name, array in chunk.items()}
            yield chunk

    def chunks(self) -> Iterator[Chunk]:
        if self._model.adapter:
            yield {name: np.zeros(shape, dtype) for name, (shape, dtype) in self._adapters.items()}
        elif self._model.folder:  # a dry run has none
            from rollmesh.models.device import pick_device, pick_dtype

            dtype = pick_dtype(self._model.dtype, pick_device(0 if self._gpu else None))
            yield from to_chunks(load_pretrained(self._model.local_folder(), dtype).named_parameters())


def _fingerprint(folder: Path) -> str:
    """One path may hold another model on another node, or after an export. Slices spare reading many gigabytes."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, max(_SLICE_BYTES, size // _SLICES)):
                file.seek(start)
                digest.update(file.read(_SLICE_BYTES))
    return digest.hexdigest()[:12]
