"""Runs in each of vLLM's workers, which import it for `WeightLoader` before they load the model."""

from vllm.model_executor.model_loader import register_model_loader

from rollmesh.engines import vllm_compat
from rollmesh.engines.vllm_compat import WeightLoader as WeightLoader

vllm_compat.use_live_weights_on_cpu()
vllm_compat.repack_experts_on_cpu()
vllm_compat.leave_transformers_classes_alone()
register_model_loader("rollmesh_blank")(vllm_compat.BlankLoader)
