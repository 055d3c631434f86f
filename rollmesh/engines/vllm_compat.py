"""The private parts of vLLM that rollmesh uses. `tests/engines/test_vllm_compat.py` fails when one changes.

Importing this module imports vLLM, which reads its environment variables then.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm import device_allocator
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload, layerwise
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS
from vllm.model_executor.models.transformers.base import Base as TransformersBackend
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason

from rollmesh.engines.held_tensors import held_memory
from rollmesh.models.cpu_kernels import linear
from rollmesh.models.weights import Chunk, from_chunk

stock_cpu_dispatch = layer_utils.dispatch_cpu_unquantized_gemm
stock_expert_setup = UnquantizedFusedMoEMethod._setup_kernel


def unreported_outputs(engine: Any) -> list[Any]:
    """What requests that report only at their end have so far. Reports at each token would slow all decoding down."""
    states = engine.output_processor.request_states.values()
    silent = (state for state in states if state.output_kind == RequestOutputKind.FINAL_ONLY)
    return [state.make_request_output([], None, FinishReason.ABORT, None) for state in silent]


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


def repack_experts_on_cpu() -> None:
    """On CPUs vLLM packs experts at their first load alone, and then reads the plain ones of a reload as if packed.

    `test_vllm_still_needs_experts_repacked` fails once this can go.
    """
    UnquantizedFusedMoEMethod._setup_kernel = _set_up_and_repack


def _set_up_and_repack(method: Any, layer: Any, w13: torch.Tensor, w2: torch.Tensor) -> None:
    reloading = method.moe_kernel is not None
    stock_expert_setup(method, layer, w13, w2)
    if reloading and current_platform.is_cpu():
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def leave_transformers_classes_alone() -> None:
    """vLLM runs some families, such as OLMo 3, through Transformers' classes, and rewrites those to compile them.

    Nothing else in the process could then build that model: not a local learner, and not an export.
    """
    TransformersBackend._decorate_cls_for_torch_compile = lambda *_, **__: None


class BlankLoader(DummyModelLoader):
    """Random parameters. vLLM's dummy loader also spoils buffers that no file holds, such as a tower's pixel means."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        tensors = model.state_dict(keep_vars=True).values()
        buffers = [(tensor, tensor.clone()) for tensor in tensors if not isinstance(tensor, torch.nn.Parameter)]
        super().load_weights(model, model_config)
        for buffer, value in buffers:
            buffer.copy_(value)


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
    """vLLM's `reload_weights` in parts, so that only one chunk at a time has to reach the workers."""

    vllm_config: Any
    model_runner: Any

    def save_constants(self) -> None:
        """A sleep at level 2 discards all that was allocated with the model, and vLLM saves only the buffers.

        That leaves out plain attributes of layers, and the state of LoRA's kernels and of the sampler.
        """
        model, pool = self.model_runner.get_model(), _weights_pool(self.vllm_config)
        return_anyway = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
        self._saved_constants = [
            (memory, memory.to("cpu", copy=True))
            for address, memory in held_memory(self.model_runner, "vllm").items()
            if address not in return_anyway and any(address in segment for segment in pool)
        ]

    def restore_constants(self) -> None:
        for memory, saved in self._saved_constants:
            memory.copy_(saved)
        self._saved_constants = []

    def begin_load(self) -> None:
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(model)
        for layer in model.modules():
            # gpt-oss copies into these directly, which a reload's placeholder would swallow.
            if "sinks" in dict(layer.named_parameters(recurse=False)):
                layerwise._place_kernel_tensors(layer, info := layerwise.get_layerwise_info(layer))
                info.reset()

    def load_chunk(self, chunk: Chunk) -> None:
        self.load_tensors({"": chunk})

    def load_tensors(self, parts_by_name: dict[str, Chunk]) -> set[str]:
        """Returns the names of which vLLM took any part. A model that reports nothing is left to `end_load`."""
        model, taken = self.model_runner.get_model(), set()
        with set_current_vllm_config(self.vllm_config):
            for name, parts in parts_by_name.items():
                tensors = from_chunk(parts)
                if self.vllm_config.model_config.hf_config.model_type == "gpt_oss":
                    tensors = _expert_by_expert(tensors)
                loaded = model.load_weights(tensors)
                if loaded is None or set(loaded):
                    taken.add(name)
        return taken

    def end_load(self) -> list[str]:
        """Returns the parameters that this load has not reached."""
        model = self.model_runner.get_model()
        stale = [] if self.vllm_config.quant_config else _not_reached(model)  # quantizing adds parameters of its own
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(model, self.vllm_config.model_config)
        _refresh_convolutions(model)
        return stale

    def unused_adapters(self, number: int) -> list[str]:
        """The layers that this adapter names, and that vLLM does not apply it to."""
        manager = self.model_runner.lora_manager._adapter_manager
        applied = manager.modules.keys() if number in manager.lora_index_to_id else ()
        return [name for name in manager.get_adapter(number).loras if name not in applied]


def _refresh_convolutions(model: Any) -> None:
    """Mamba 2 reads its convolution through a view. CPUs with AVX512-BF16 pack the weight, which parts it from that."""
    for layer in model.modules():
        if hasattr(layer, "conv_weights") and hasattr(layer.conv1d, "_cpu_unpacked_conv_weight"):
            layer.conv_weights.copy_(layer.conv1d._cpu_unpacked_conv_weight)


def _weights_pool(config: Any) -> list[range]:
    """The addresses of what was allocated with the model."""
    if not config.model_config.enable_sleep_mode:
        return []
    segments = device_allocator.get_mem_allocator_instance().pointer_to_data.items()
    return [range(start, start + segment.handle[1]) for start, segment in segments if segment.tag == "weights"]


def _expert_by_expert(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """gpt-oss's stacked experts would be copied into the placeholders too. One at a time, they go through a loader."""
    for key, tensor in tensors:
        layer, stacked, kind = key.rpartition(".experts.")
        if stacked:
            yield from ((f"{layer}.experts.{number}.{kind}", expert) for number, expert in enumerate(tensor))
        else:
            yield key, tensor


def _not_reached(model: Any) -> list[str]:
    """During a reload, a layer waits until it has all of its tensors. A tied parameter is reached through any layer."""
    waiting, reached = {}, set()
    for prefix, layer in model.named_modules():
        info = layerwise.get_layerwise_info(layer)
        given = {name for name, _ in info.loaded_weights} | SKIP_LOAD_TENSORS
        parameters = info.kernel_tensors[0] if info.can_load() else dict(layer.named_parameters(recurse=False))
        for name, parameter in parameters.items():
            if info.can_load() and name not in given:
                waiting[id(parameter)] = f"{prefix}.{name}"
            else:
                reached.add(id(parameter))
    return [name for key, name in waiting.items() if key not in reached]
