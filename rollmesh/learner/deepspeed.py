"""The DeepSpeed backend: ZeRO 2 and 3 around torch's AdamW, so that no kernel has to be compiled."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from rollmesh.config.schema import LearnerConfig, OptimConfig
from rollmesh.learner.backend import Backend
from rollmesh.learner.deepspeed_compat import full_shape, import_deepspeed, load_master, relink_optimizer_state
from rollmesh.learner.microbatches import MicroBatch
from rollmesh.learner.network import Network

_BUCKET = 2**24  # elements; DeepSpeed's default takes 2 GB for each buffer, whatever the model


class DeepSpeedBackend(Backend):
    """It needs a process group, also for one worker."""

    def __init__(self, network: Network, config: LearnerConfig, optim: OptimConfig, device: torch.device) -> None:
        self.network, self._device = network, device
        self._deepspeed = import_deepspeed(device)
        self._adam = torch.optim.AdamW(
            network.groups(), 0.0, optim.betas, optim.eps, optim.weight_decay, fused=not config.offload_optimizer
        )
        masters = [(parameter, parameter.detach()) for parameter in network.parameters() if parameter.requires_grad]
        settings = _settings(config, optim, network.dtype, device)
        self._engine, *_ = self._deepspeed.initialize(model=network, optimizer=self._adam, config=settings)
        self.forward = self._engine
        # DeepSpeed makes its master copy after casting, and gives access to Adam's state only after a step.
        outputs = MicroBatch.idle(device).through(self.forward)
        self.backward(0 * torch.stack([output.float().sum() for output in outputs]).sum())
        self.step([0.0, 0.0])
        for state in self._adam.state.values():
            state["step"].zero_()
        if config.zero_stage == 2:
            relink_optimizer_state(self._engine.optimizer)
        for parameter, value in masters if network.dtype != torch.float32 else ():
            self.load(parameter, "", value)

    def backward(self, loss: torch.Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, rates: Sequence[float]) -> float:
        for group, rate in zip(self._adam.param_groups, rates, strict=False):
            group["lr"] = rate
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.nan

    def full_tensor(self, parameter: torch.Tensor) -> torch.Tensor:
        if parameter.requires_grad:
            return self._deepspeed.utils.safe_get_full_fp32_param(parameter)
        with self._deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().to(torch.float32, copy=True)

    def optimizer_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        if not parameter.requires_grad:
            return {}
        get = self._deepspeed.utils.safe_get_full_optimizer_state
        step = next(iter(self._adam.state.values()))["step"]
        return {"step": step.clone(), **{key: get(parameter, key) for key in ("exp_avg", "exp_avg_sq")}}

    @torch.no_grad()
    def load(self, parameter: torch.Tensor, key: str, value: torch.Tensor) -> None:
        value = value.to(self._device)
        if key == "step":
            for state in self._adam.state.values():
                state["step"].copy_(value)
        elif parameter.requires_grad:
            load_master(self._engine.optimizer, parameter, key or None, value)
        if not key:
            with self._deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):  # the copy that passes use
                parameter.copy_(value)

    def offload(self, away: bool) -> None:
        """DeepSpeed moves its state only around its own compiled Adam, so what was not offloaded at the start stays."""

    def shape(self, parameter: torch.Tensor) -> torch.Size:
        return full_shape(parameter)


def _settings(config: LearnerConfig, optim: OptimConfig, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    host = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # the number of passes differs from step to step
        "gradient_clipping": optim.grad_clip,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": config.zero_stage,
            "reduce_bucket_size": _BUCKET,
            "allgather_bucket_size": _BUCKET,
            **({"offload_optimizer": host} if config.offload_optimizer else {}),
            **({"offload_param": host} if config.offload_parameters else {}),
        },
    }
