"""vLLM, run inside the calling process: a separate engine process would add a minute of imports to every start."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from rollmesh.config.schema import EngineConfig
from rollmesh.errors import InputError
from rollmesh.hardware import dtype_name, pick_dtype
from rollmesh.models import ModelInfo
from rollmesh.processor import decoded
from rollmesh.types import Completion, Request
from rollmesh.weights import Chunk


class VllmEngine:
    def __init__(self, config: EngineConfig, model: ModelInfo, device: torch.device, shared_gpu: bool = False) -> None:
        on_cpu = device.type == "cpu"
        # A replica never spans nodes, so its own traffic stays on loopback.
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        if on_cpu:
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # binding leaves a core idle
            os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")  # else the sampler wants a C++ compiler, and time
        from vllm import EngineArgs, LLMEngine

        self._stop_ids = list(model.stop_ids)
        self._frozen, self._tower_stands = model.freeze_vision, False  # the first load may bring a checkpoint's tower
        self._sleeps = shared_gpu and not on_cpu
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
            "enable_sleep_mode": self._sleeps,
        }
        if model.image_token:
            fixed["mm_processor_kwargs"] = model.processor_kwargs
        if clashes := fixed.keys() & config.vllm.keys():
            raise InputError(
                f"engine.vllm.{min(clashes)} cannot be set: rollmesh derives it from the rest of the config"
            )
        tuned: dict[str, Any] = {"disable_log_stats": True, "gpu_memory_utilization": config.gpu_memory_utilization}
        if model.image_token:
            tuned |= {"limit_mm_per_prompt": {"video": 0}, "skip_mm_profiling": on_cpu}
        if on_cpu:
            tuned |= {
                "enforce_eager": True,
                "block_size": 32,  # prefixes are shared by whole blocks, and the default is 128
                "kv_cache_memory_bytes": int(config.cache_gib * 2**30),
                "gpu_memory_utilization": 0.01,  # it would insist on finding this share of the host's memory free
            }
        try:
            arguments = EngineArgs(**{**tuned, **config.vllm, **fixed})
        except TypeError as error:
            raise InputError(f"engine.vllm: {error}") from None
        self._engine = LLMEngine.from_engine_args(arguments)

    def describe(self) -> str:
        return self._description

    def add(self, key: str, request: Request) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        parameters = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            seed=request.seed,
            logprobs=0,
            ignore_eos=True,
            stop_token_ids=self._stop_ids,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt: dict[str, Any] = {"type": "token", "prompt_token_ids": list(request.prompt)}
        if request.images:
            raw = {
                "prompt_token_ids": prompt["prompt_token_ids"],
                "multi_modal_data": {"image": [decoded(image) for image in request.images]},
                "multi_modal_uuids": {"image": [image.digest for image in request.images]},
            }
            (prompt,) = self._engine.renderer.render_cmpl([raw])
        self._engine.add_request(key, prompt, parameters)

    def step(self) -> dict[str, Completion]:
        finished = {}
        for output in self._engine.step():
            if output.finished:
                (result,) = output.outputs
                pairs = zip(result.token_ids, result.logprobs, strict=True)
                logprobs = tuple(options[token].logprob for token, options in pairs)
                finished[output.request_id] = Completion(tuple(result.token_ids), logprobs)
        return finished

    def load(self, chunks: Iterable[Chunk]) -> None:
        self._engine.collective_rpc("begin_load")
        for chunk in chunks:
            self._engine.collective_rpc("load_chunk", args=(chunk,))
        self._engine.collective_rpc("end_load")
        if not self._tower_stands:
            self._engine.reset_encoder_cache()
        self._tower_stands = self._frozen
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept prefixes that were computed with the old weights")

    def sleep(self) -> None:
        if self._sleeps:
            self._engine.sleep(level=1)

    def wake(self) -> None:
        if self._sleeps:
            self._engine.wake_up()
