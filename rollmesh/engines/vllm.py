"""vLLM, run inside the calling process: a separate engine process would add a minute of imports to every start."""

import copy
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig

from rollmesh.config.schema import EngineConfig
from rollmesh.engines.vllm_images import bounded_processor_kwargs
from rollmesh.engines.vllm_requests import VllmRequests
from rollmesh.engines.vllm_weights import VllmWeights
from rollmesh.errors import InputError
from rollmesh.models.device import dtype_name, pick_dtype
from rollmesh.models.info import ModelInfo
from rollmesh.models.weights import Chunk
from rollmesh.types import Completion, Request


def set_variables(device: torch.device) -> None:
    """Before vLLM is imported."""
    # A replica never spans nodes, so its own traffic stays on loopback.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if device.type == "cpu":
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # binding leaves a core idle
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")  # too late for torch's own compiler, but vLLM reads it


def _is_recurrent(model: ModelInfo) -> bool:
    config = AutoConfig.from_pretrained(model.local_folder()).get_text_config()
    return bool({"linear_attention", "mamba", "conv", "hybrid"} & set(getattr(config, "layer_types", None) or ()))


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class VllmEngine:
    def __init__(self, config: EngineConfig, model: ModelInfo, device: torch.device, shared_gpu: bool = False) -> None:
        on_cpu = device.type == "cpu"
        set_variables(device)
        from vllm import EngineArgs, LLMEngine
        from vllm.usage.usage_lib import UsageContext

        self._frozen, self._tower_unchanged = (
            model.freeze_vision,
            False,
        )  # the first load may bring a checkpoint's tower
        self._sleeps = shared_gpu
        # On CPUs the sampler would want a C++ compiler, and time.
        self._compiling = partial(torch.compiler.set_stance, "force_eager") if on_cpu else nullcontext
        dtype = dtype_name(pick_dtype(model.dtype, device))
        self._description = f"vLLM, {device.type}, {dtype}"
        fixed = {
            "model": model.local_folder(),
            "dtype": dtype,
            "max_model_len": model.context,
            "tensor_parallel_size": config.tensor_parallel,
            # Left to itself inside Ray, vLLM would ask Ray for GPUs that the plan has already given out.
            "distributed_executor_backend": "uni" if config.tensor_parallel == 1 else "mp",
            "logprobs_mode": "processed_logprobs",  # after the temperature, as the learner computes them
            "generation_config": "vllm",  # no top-p or penalty from the model's own defaults
            "worker_extension_cls": "rollmesh.engines.vllm_worker.WeightLoader",
            "enable_sleep_mode": shared_gpu and not on_cpu,  # on CPUs, a sleep only pauses the scheduler
        }
        if model.image_token:
            fixed["mm_processor_kwargs"] = bounded_processor_kwargs(model)
        if config.deterministic:  # the compiler picks kernels by timing them, so each start may round differently
            fixed |= {"enable_prefix_caching": False, "enforce_eager": True}
        self._model, self._weights = model, VllmWeights(model, getattr(torch, dtype), device, shared_gpu)
        fixed |= self._weights.arguments
        if clashes := fixed.keys() & config.vllm.keys():
            raise InputError(
                f"engine.vllm.{min(clashes)} cannot be set: rollmesh derives it from the rest of the config"
            )
        tuned: dict[str, Any] = {"disable_log_stats": True, "gpu_memory_utilization": config.gpu_memory_utilization}
        # Else vLLM would prefer the second copy that Mistral's folders hold, under other names.
        tuned |= {"config_format": "hf", "load_format": "rollmesh_blank" if self._weights.blank else "safetensors"}
        if model.image_token:
            counts = {"video": 0, "image": model.max_images} if model.max_images else {"video": 0}
            tuned |= {"limit_mm_per_prompt": counts, "skip_mm_profiling": on_cpu}
        else:
            tuned["language_model_only"] = True
        if _is_recurrent(model):  # vLLM would refuse to start unless its cache holds a state for each of up to 1,024
            tuned["max_num_seqs"] = 128
        if on_cpu:
            tuned |= {
                "enforce_eager": True,
                "block_size": 32,  # prefixes are shared by whole blocks, and the default is 128
                "kv_cache_memory_bytes": int(config.cache_gib * 2**30),
                "gpu_memory_utilization": 0.01,  # it would insist on finding this share of the host's memory free
            }
        try:
            arguments = EngineArgs(**copy.deepcopy(tuned | config.vllm | fixed))  # vLLM may write into what it is given
        except TypeError as error:
            raise InputError(f"engine.vllm: {error}") from None
        self._load_threads = torch.get_num_threads()  # on GPUs, vLLM goes down to one once it has its model
        # Only for a known use does vLLM fit its batches to the card.
        self._engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
        self._requests = VllmRequests(self._engine, model)
        self._weights.start(self._engine)

    def describe(self) -> str:
        return self._description

    def add(self, key: str, request: Request) -> None:
        if self._weights.blank:
            self._weights.load_base()
        self._requests.add(key, request, self._weights.lora)

    def abort(self, key: str) -> bool:
        self._requests.abort(key)
        return True

    def step(self) -> dict[str, Completion]:
        with self._compiling():
            return self._requests.step()

    def pause(self) -> dict[str, int]:
        return self._requests.pause()

    def resume(self) -> None:
        self._requests.resume(self._weights.lora)

    def load(self, chunks: Iterable[Chunk]) -> None:
        with _threads(self._load_threads):
            self._weights.load(chunks)
        if not self._tower_unchanged:
            self._engine.reset_encoder_cache()
        self._tower_unchanged = self._frozen
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept prefixes that were computed with the old weights")

    def forget(self) -> None:
        if self._model.image_token:  # vLLM encodes together those of a request's images that it has not cached
            self._engine.reset_encoder_cache()

    def sleep(self) -> None:
        if self._sleeps:
            self._engine.sleep(level=1)

    def wake(self) -> None:
        if self._sleeps:
            self._engine.wake_up()

    def discard(self) -> bool:
        if not (self._sleeps and self._weights.can_come_back):
            return False
        self._engine.collective_rpc("save_constants")
        self._engine.sleep(level=2)
        self._weights.blank = True
        return True

    def restore(self, chunks: Iterable[Chunk] | None) -> None:
        self._engine.wake_up(["weights"])  # a load needs room of its own, which the KV cache would take
        self._engine.collective_rpc("restore_constants")
        try:
            if chunks is None:
                self._weights.load_base()
            else:
                self.load(chunks)
        finally:
            self._engine.wake_up()

    def close(self) -> None:
        from rollmesh.engines.vllm_compat import release_process_groups, stop_workers

        stop_workers(self._engine)
        del self._engine, self._requests, self._weights
        release_process_groups()
