"""The device and number type that a process computes with. Sampler and learner both ask here, and so agree."""

import torch


def pick_device(index: int | None) -> torch.device:
    """The GPU with this index, if the plan gave one and it is real. Ray's GPUs may be merely logical."""
    return torch.device("cuda", index) if index is not None and torch.cuda.is_available() else torch.device("cpu")


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return getattr(torch, name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
