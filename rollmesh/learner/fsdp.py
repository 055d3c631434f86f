"""The FSDP2 backend. In float32 it also works in one process without a process group."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rollmesh.learner.backend import Backend, blocks, own_rows, rank_and_size, summed
from rollmesh.learner.lockstep import check_before_collectives
from rollmesh.learner.network import Network
from rollmesh.models.torch_compat import reset_fsdp
from rollmesh.models.tower import tower_modules
from rollmesh.models.weights import is_quantized

if TYPE_CHECKING:
    from rollmesh.config.schema import LearnerConfig, OptimConfig
    from rollmesh.learner.slices import Slices

_HOST = torch.device("cpu")


class Fsdp(Backend):
    """Offloading the parameters takes gradients and optimizer along: the step then runs on the host."""

    def __init__(
        self,
        network: Network,
        config: "LearnerConfig",
        optim: "OptimConfig",
        device: torch.device,
        slices: "Slices | None" = None,
    ) -> None:
        self.network, self._config, self._clip, self._device = network, config, optim.grad_clip, device
        with slices.handed_over() if slices else nullcontext():
            _shard(network, device, config.offload_parameters)
        self.forward = network
        groups = network.groups() or [{"params": []}]
        self._optimizer = torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, optim.weight_decay, fused=True)
        self._home = _HOST if config.offload_parameters else device

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self, rates: Sequence[float]) -> float:
        gradients = [_local(parameter.grad) for parameter in self.network.parameters() if parameter.grad is not None]
        norm = summed(torch.nn.utils.get_total_norm(gradients).to(self._device).double() ** 2).sqrt().item()
        if math.isfinite(norm):
            if 0 < self._clip < norm:
                for gradient in gradients:
                    gradient.mul_(self._clip / (norm + 1e-6))
            for group, rate in zip(self._optimizer.param_groups, rates, strict=False):
                group["lr"] = rate
            self._move_moments(self._home)
            self._optimizer.step()
            self._move_moments(self._moments_home)
        self._optimizer.zero_grad()
        return norm

    def abandon(self) -> None:
        self.network.zero_grad()  # of the units that are gathered, which FSDP would add to the next pass's
        if isinstance(self.network, FSDPModule):
            reset_fsdp(self.network)
            self.network.zero_grad()

    def full_tensor(self, parameter: torch.Tensor) -> torch.Tensor:
        tensor = parameter.detach()
        return tensor.to(self._device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]

    def optimizer_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return {key: self.full_tensor(value) for key, value in self._optimizer.state.get(parameter, {}).items()}

    def shard(self, parameter: torch.Tensor) -> torch.Tensor:
        return _local(parameter) if isinstance(parameter, DTensor) else own_rows(parameter.detach())

    def optimizer_shards(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return {key: self.shard(value) for key, value in self._optimizer.state.get(parameter, {}).items()}

    def load(self, parameter: torch.Tensor, key: str, value: torch.Tensor) -> None:
        if key != "step" and isinstance(parameter, DTensor):
            value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        if key:
            self._optimizer.state[parameter][key] = value.to(self._moments_home, copy=True)
        else:
            _local(parameter).copy_(_local(value))

    def offload(self, away: bool) -> None:
        if self._config.offload_parameters:
            return
        groups = self._optimizer.param_groups
        states = [self._optimizer.state.pop(parameter, {}) for group in groups for parameter in group["params"]]
        self.network.to(_HOST if away else self._device)
        for group, moved in zip(groups, self.network.groups(), strict=False):
            group["params"] = moved["params"]  # they may be new objects
        self._optimizer.state.update(
            zip((parameter for group in groups for parameter in group["params"]), states, strict=True)
        )
        self._move_moments(_HOST if away else self._moments_home)

    @property
    def _moments_home(self) -> torch.device:
        return _HOST if self._config.offload_optimizer else self._home

    def _move_moments(self, device: torch.device) -> None:
        for state in self._optimizer.state.values():
            state.update({key: value.to(device) for key, value in state.items()})


class _Tower(torch.nn.Module):
    """Makes one unit of a tower's modules, which a worker without an image can enter with the others."""

    def __init__(self, parts: list[torch.nn.Module]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def is_sharded(dtype: torch.dtype, device: torch.device, offload: bool) -> bool:
    """With nothing to share out, to cast or to fetch, FSDP would only add copies."""
    return rank_and_size()[1] > 1 or dtype != torch.float32 or (offload and device.type == "cuda")


def _shard(network: Network, device: torch.device, offload: bool) -> None:
    _, workers = rank_and_size()
    if not is_sharded(network.dtype, device, offload):
        network.to(device)
        return
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (workers,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=network.dtype, reduce_dtype=torch.float32),
        "reshard_after_forward": True,  # the root too, or it would keep a copy that loading weights leaves stale
        "ignored_params": set(filter(is_quantized, network.parameters())),  # each worker keeps those whole
        **({"offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda")} if offload else {}),
    }
    layers, tower = blocks(network.model, network.model.get_decoder()), _Tower(tower_modules(network.model))
    for block in reversed(layers):
        fully_shard(block, **options)
    if tower.parts:
        network.add_module("tower", tower)
        fully_shard(tower, **options)
        options["ignored_params"] = {*options["ignored_params"], *tower.parameters()}  # the model holds them too
        if network.vision:
            network.vision.with_tower = tower
        for first in layers[:1]:  # or it would fetch the tower for the backward pass, even a frozen one
            first.set_modules_to_backward_prefetch([first])
    fully_shard(network, **options)  # embeddings and head stay in one unit, so that tied ones stay tied
    for module in network.modules():
        if isinstance(module, FSDPModule):
            check_before_collectives(module)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
