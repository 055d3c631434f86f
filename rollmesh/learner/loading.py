"""Brings a model from its files into a worker: only this worker's slice where that can be read, or else whole."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from rollmesh.config.schema import LearnerConfig
from rollmesh.learner.fsdp import is_sharded
from rollmesh.learner.lockstep import greatest
from rollmesh.learner.network import Network
from rollmesh.learner.slices import Slices
from rollmesh.models.info import ModelInfo
from rollmesh.models.layout import Layout
from rollmesh.models.lora import add_adapter, add_unset_adapter, load_policy, unset_4bit_layers
from rollmesh.models.skeleton import replace_parameters, skeleton
from rollmesh.models.vision import Vision
from rollmesh.models.weights import is_quantized

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")


def load_network(
    info: ModelInfo, config: LearnerConfig, device: torch.device, dtype: torch.dtype, trained: bool
) -> tuple[Network, Slices | None]:
    """With slices, the network is a skeleton until `Fsdp` has both. Weights that are not trained are in `dtype`."""
    adapted = info.adapter is not None
    held = torch.float32 if trained and not adapted else dtype
    by_fsdp = (config.backend == "fsdp" or not trained) and is_sharded(dtype, device, config.offload_parameters)
    home = _HOST if config.offload_parameters else device
    sliced = _load_slices(info, held, device, home) if by_fsdp else None
    model, slices = sliced or (_load_whole(info, held, device), None)
    if not trained:
        model.requires_grad_(False)
    vision = Vision(info, model, info.freeze_vision or not trained) if info.image_token else None
    with slices.gathered_on_use() if slices else nullcontext():
        return Network(model, device, dtype, adapted, vision, _assumed if info.weightless else _on_all_workers), slices


def _load_slices(
    info: ModelInfo, dtype: torch.dtype, device: torch.device, home: torch.device
) -> tuple[Any, Slices] | None:
    folder = info.local_folder()
    if _is_4bit(info):
        return None
    layout = None if info.weightless else Layout(folder)
    if layout and not layout.has_rows():
        log.info("the files of %s cannot be read in slices, so each worker loads the whole model", info.name)
        return None
    model = skeleton(folder, dtype, device)
    if layout:
        layout.read_buffers(model)
    slices = Slices(model, layout.read_rows if layout else None, home)
    if info.adapter and info.weightless:
        add_unset_adapter(model, folder, info.adapter, device)
    elif info.adapter:
        add_adapter(model, folder, info.adapter, device)
    return model, slices


def _load_whole(info: ModelInfo, dtype: torch.dtype, device: torch.device) -> Any:
    folder = info.local_folder()
    if not info.weightless:
        return load_policy(folder, dtype, info.adapter, device)
    place = device if _is_4bit(info) else _HOST
    model = skeleton(folder, dtype, place)
    if _is_4bit(info):
        unset_4bit_layers(model, dtype, device)
    replace_parameters(model, lambda _, old: None if is_quantized(old) else old.new_empty(old.shape))
    if info.adapter:
        add_unset_adapter(model, folder, info.adapter, place)
    return model


def _is_4bit(info: ModelInfo) -> bool:
    return info.adapter is not None and info.adapter.quantization != "none"


def _on_all_workers(probe: Callable[[], bool]) -> bool:
    """Workers that judged a probe differently would go on to different collectives."""
    return greatest(int(not probe())) == [0]


def _assumed(probe: Callable[[], bool]) -> bool:
    """A model without weights computes nothing that could be compared."""
    return True
