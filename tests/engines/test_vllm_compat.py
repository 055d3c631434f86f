"""Needs neither a model nor a GPU. What these parts do is tested on a running engine, in test_contract.py."""

import inspect

import pytest

from rollmesh.engines import vllm_build
from tests.support.remote import Child

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not vllm_build(), reason="needs vLLM: make install, on Linux")]


def check_private_parts():
    from vllm import LLMEngine
    from vllm.device_allocator.cumem import CuMemAllocator
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.renderers import BaseRenderer
    from vllm.v1.engine.core_client import InprocClient
    from vllm.v1.engine.output_processor import RequestState

    from rollmesh.engines import vllm_compat, vllm_worker

    calls = [
        (vllm_compat.stock_cpu_dispatch, "layer", "remove_weight"),
        (vllm_compat.set_current_vllm_config, "config"),
        (vllm_compat.initialize_layerwise_reload, "model"),
        (vllm_compat.finalize_layerwise_reload, "model", "model_config"),
        (vllm_compat.stock_expert_setup, "self", "layer", "w13", "w2"),
        (vllm_compat.layerwise._place_kernel_tensors, "layer", "info"),
        (vllm_compat.cleanup_dist_env_and_memory,),
        (BaseRenderer.render_cmpl, "self", "prompts"),
        (InprocClient.shutdown, "self"),
        (RequestState.make_request_output, "self", "new_token_ids", "pooling_output", "finish_reason", "stop_reason"),
    ]
    for function, *arguments in calls:
        inspect.signature(function).bind(*arguments)
    assert {"renderer", "engine_core", "output_processor"} <= set(LLMEngine.__init__.__code__.co_names)
    assert (
        "_decorate_cls_for_torch_compile"
        in vllm_compat.TransformersBackend._decorate_for_torch_compile.__code__.co_names
    )
    reloading = vllm_compat.layerwise.LayerReloadingInfo
    assert {"loaded_weights", "kernel_tensors"} <= reloading.__dataclass_fields__.keys() and reloading.can_load
    assert "_adapter_manager" in WorkerLoRAManager.create_lora_manager.__code__.co_names
    assert {"modules", "lora_index_to_id"} <= set(LoRAModelManager.__init__.__code__.co_names)
    # `_weights_pool` reads CUDA's allocator, for which test_sleep.py has a stand-in.
    assert "pointer_to_data" in CuMemAllocator.__init__.__code__.co_names
    assert "size_in_bytes = handle[1]" in inspect.getsource(CuMemAllocator.sleep)
    assert "self.pointer_to_data[py_d_mem] = AllocationData(" in inspect.getsource(CuMemAllocator)

    # The replacement works only while vLLM looks the function up at each use, and then calls what that left behind.
    assert vllm_worker.WeightLoader is vllm_compat.WeightLoader
    assert vllm_compat.layer_utils.dispatch_cpu_unquantized_gemm is not vllm_compat.stock_cpu_dispatch
    assert "import dispatch_cpu_unquantized_gemm" in inspect.getsource(UnquantizedLinearMethod)
    assert "_cpu_unpacked_conv_weight" in vllm_compat.stock_cpu_dispatch.__code__.co_names
    assert "layer.cpu_linear(" in inspect.getsource(vllm_compat.layer_utils.cpu_unquantized_gemm)


def test_the_private_parts_are_there_and_take_our_arguments():
    with Child() as child:
        child.submit(check_private_parts).result()
