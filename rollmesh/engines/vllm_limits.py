"""What vLLM cannot run, as far as that is known before it starts. Where `engine.name` is auto, it then steps aside."""

from typing import Any

import torch
import transformers

from rollmesh.engines import NO_PICTURES_ON_CPUS
from rollmesh.engines.vllm import set_variables
from rollmesh.engines.vllm_weights import why_fixed
from rollmesh.models.info import BIDIRECTIONAL_IMAGES, ModelInfo

_CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)


def obstacle(model: ModelInfo, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why vLLM cannot sample from this model, or follow its training."""
    set_variables(device)
    config = transformers.AutoConfig.from_pretrained(model.local_folder())
    if device.type == "cuda" and model.adapter and dtype == torch.float32:
        return "on GPUs vLLM runs LoRA only in bfloat16"
    if device.type == "cpu" and (reason := _on_cpus(model, config, dtype)):
        return reason
    if (model.trained or model.from_checkpoint or model.adapter) and (reason := why_fixed(model.local_folder())):
        return reason
    return None if _is_known(config) else f"vLLM does not know the architecture {config.model_type}"


def _on_cpus(model: ModelInfo, config: Any, dtype: torch.dtype) -> str | None:
    text = config.get_text_config()
    if "linear_attention" in (getattr(text, "layer_types", None) or ()) and dtype == torch.float32:
        return "on CPUs vLLM runs recurrent layers only in bfloat16"
    if model.image_token and config.model_type in BIDIRECTIONAL_IMAGES:
        return NO_PICTURES_ON_CPUS
    if (head := text.to_dict().get("head_dim")) and head not in _CPU_HEAD_SIZES:
        return f"on CPUs vLLM has no attention for heads of size {head}"
    return None


def _is_known(config: Any) -> bool:
    """To vLLM itself; or else fit for the backend with which it runs Transformers' own classes."""
    from vllm import ModelRegistry

    names = config.architectures
    if not names or set(names) & set(ModelRegistry.get_supported_archs()):
        return True
    return any(getattr(transformers, name).is_backend_compatible() for name in names if hasattr(transformers, name))
