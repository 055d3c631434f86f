"""Runs in each of vLLM's workers, which import it before they load the model."""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from rollmesh.models.cpu_kernels import linear
from rollmesh.models.weights import Chunk, from_chunk

stock_cpu_dispatch = layer_utils.dispatch_cpu_unquantized_gemm


def _dispatch_to_live_weights(layer: Any, remove_weight: bool) -> None:
    """On CPUs vLLM packs a private copy of each linear layer, which a reload leaves stale while reporting success.

    `test_vllm_still_needs_live_weights` fails once this can go.
    """
    if layer.weight.ndim == 2:
        layer.cpu_linear = linear
    else:
        stock_cpu_dispatch(layer, remove_weight)


layer_utils.dispatch_cpu_unquantized_gemm = _dispatch_to_live_weights


class WeightLoader:
    """vLLM's `reload_weights` in three parts, so that only one chunk at a time has to reach the workers."""

    vllm_config: Any
    model_runner: Any

    def begin_load(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.model_runner.get_model())

    def load_chunk(self, chunk: Chunk) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.get_model().load_weights(from_chunk(chunk))

    def end_load(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(self.model_runner.get_model(), self.vllm_config.model_config)
