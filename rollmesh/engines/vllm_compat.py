"""The private parts of vLLM that rollmesh uses. `tests/engines/test_vllm_compat.py` fails when one changes.

Importing this module imports vLLM, which reads its environment variables then.
"""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from rollmesh.models.cpu_kernels import linear
from rollmesh.models.weights import Chunk, from_chunk

stock_cpu_dispatch = layer_utils.dispatch_cpu_unquantized_gemm


def use_live_weights_on_cpu() -> None:
    """On CPUs vLLM packs a private copy of each linear layer, which a reload leaves stale while reporting success.

    `test_vllm_still_needs_live_weights` fails once this can go.
    """
    layer_utils.dispatch_cpu_unquantized_gemm = _dispatch_to_live_weights


def _dispatch_to_live_weights(layer: Any, remove_weight: bool) -> None:
    if layer.weight.ndim == 2:
        layer.cpu_linear = linear
    else:
        stock_cpu_dispatch(layer, remove_weight)


def render_with_images(engine: Any, prompt: dict[str, Any]) -> dict[str, Any]:
    """A prompt of token ids and images, in the form that `LLMEngine.add_request` takes."""
    (rendered,) = engine.renderer.render_cmpl([prompt])
    return rendered


def stop_workers(engine: Any) -> None:
    engine.engine_core.shutdown()


def release_process_groups() -> None:
    """vLLM keeps them in globals, where they would stand in the way of the process's next engine."""
    cleanup_dist_env_and_memory()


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
