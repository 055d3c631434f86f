"""The models that a learner holds: the policy, and a critic, a reference and a teacher where the run needs them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from rollmesh.algorithms.registry import needs_reference
from rollmesh.config import Config
from rollmesh.errors import InputError
from rollmesh.learner.backend import Backend, recompute_blocks
from rollmesh.learner.deepspeed import DeepSpeedBackend
from rollmesh.learner.fsdp import Fsdp
from rollmesh.learner.loading import load_network
from rollmesh.learner.settings import LearnerSettings
from rollmesh.models.contexts import compacted
from rollmesh.models.device import pick_dtype
from rollmesh.models.info import ModelInfo, critic_model, teacher_model
from rollmesh.models.old_checkpoints import current_name
from rollmesh.models.peft_compat import adapters_disabled, check_adapters_can_be_disabled
from rollmesh.models.weights import Chunk, as_shard, chunk_names, from_chunk, to_chunks
from rollmesh.types import Sample

_CRITIC = "critic."
_BYTES = {"model": 4, "optimizer": 8, "critic": 12}  # of each part of the state, for a parameter
Parameters = Mapping[str, torch.Tensor]


class ModelSet:
    """With a value head on the policy, `critic` is `policy`."""

    def __init__(self, model: ModelInfo, config: LearnerSettings | Config, device: torch.device) -> None:
        learner = config.learner
        self.dtype = pick_dtype(model.dtype, device)
        self.branching = learner.packing != "flat"
        self.takes_trunks = learner.backend == "fsdp"  # they take more memory, and only FSDP can do without them later
        self._all: list[Backend] = []

        def join(info: ModelInfo, trained: bool = True, head: str | None = None) -> Backend:
            network, slices = load_network(info, learner, device, self.dtype, trained)
            if learner.packing == "tree" and network.masking == "none":
                raise InputError(f"learner.packing: {info.name} computes a tree differently from its rows; use flat")
            self.branching &= network.masking != "none"
            self.takes_trunks &= network.takes_trunks
            if head:
                network.add_value_head(keep_logits=head == "head")
            if learner.gradient_checkpointing and trained:
                recompute_blocks(network.model)
            if trained and learner.backend == "deepspeed":
                self._all.append(DeepSpeedBackend(network, learner, config.optim, device))
            else:
                self._all.append(Fsdp(network, learner, config.optim, device, slices))
            return self._all[-1]

        kind = config.critic.kind if config.algorithm.has_critic else None
        self.policy = join(model, head=kind if kind == "head" else None)
        self.critic = self.policy if kind else None
        if kind == "separate":
            self.critic = join(critic_model(config, model), head=kind)
        self.has_reference = needs_reference(config)
        self.reference: Backend | None = None
        if self.has_reference and model.adapter:  # the policy without its adapter is the reference
            check_adapters_can_be_disabled()
        elif self.has_reference:
            self.reference = join(model, trained=False)
        self.teacher = join(teacher_model(config, model), trained=False) if config.teacher.path else None

    @contextmanager
    def as_reference(self) -> Iterator[Backend]:
        """The reference policy, for forward passes without gradients."""
        if self.reference:
            yield self.reference
        else:
            with adapters_disabled(self.policy.network):
                yield self.policy

    def keyed(self, samples: Sequence[Sample], for_teacher: bool = False) -> Sequence[Sample]:
        """The samples with each image expanded to its keys. Each model meets the images in one order, so all agree.

        The teacher may expand an image to another length.
        """
        keyed, readers = samples, [backend for backend in self._all if (backend is self.teacher) == for_teacher]
        for vision in filter(None, (backend.network.vision for backend in readers)):
            vision.forget_keys()
            keys = iter(compacted(vision.keys(sample.context, sample.images) for sample in samples if sample.images))
            keyed = [replace(sample, context=next(keys)) if sample.images else sample for sample in samples]
        return keyed

    def weights(self) -> Iterator[Chunk]:
        """The policy's weights as the sampler takes them."""
        body = self.policy.network.body()
        return to_chunks((name, self.policy.full_tensor(tensor).to(self.dtype)) for name, tensor in body.items())

    def weight_shards(self, frozen: bool) -> Iterator[Chunk]:
        """This worker's rows of those `weights` that are frozen, or of the others. All workers' chunks correspond."""
        policy = self.policy
        body = {name: one for name, one in policy.network.body().items() if one.requires_grad != frozen}
        for names in chunk_names({name: policy.shape(one).numel() * self.dtype.itemsize for name, one in body.items()}):
            yield as_shard((name, policy.shard(body[name]).to(self.dtype)) for name in names)

    def state_shards(self, part: str) -> Iterator[Chunk]:
        """This worker's rows of `state`."""
        backend, parameters = self._owner(critic=part == "critic")
        for names in chunk_names(self._sizes(part)):
            own = {name: parameters[name] for name in names}
            yield as_shard(_state_tensors(part, own, backend.shard, backend.optimizer_shards))

    def state_bytes(self) -> int:
        return sum(sum(self._sizes(part).values()) for part in _BYTES)

    def state(self, part: str) -> Iterator[Chunk]:
        """Whole float32 tensors, the same for any backend and number of workers.

        The parts are the policy's "model" and "optimizer", and the "critic" with its own optimizer's.
        """
        backend, parameters = self._owner(critic=part == "critic")
        return to_chunks(_state_tensors(part, parameters, backend.full_tensor, backend.optimizer_state))

    @torch.no_grad()
    def restore(self, chunk: Chunk) -> None:
        """Take back one chunk of `state`."""
        backend, parameters = self._owner(critic=any(name.startswith(_CRITIC) for name in chunk))
        backend.network.forget_features()
        for name, value in from_chunk(chunk):
            name, _, key = name.partition("/")
            parameter = parameters.get(name, parameters.get(current_name(name)))
            if parameter is None or (key != "step" and backend.shape(parameter) != value.shape):
                raise InputError(f"the checkpoint is of another model than model.path: its {name} does not fit")
            backend.load(parameter, key, value)

    def offload(self, away: bool) -> None:
        """Move weights and optimizer state to the host while the sampler has the GPU, or bring them back."""
        for backend in self._all:
            backend.network.forget_features()
            backend.offload(away)
        torch.cuda.empty_cache()

    def abandon(self) -> None:
        """After running out of memory."""
        for backend in self._all:
            backend.network.forget_features()
            backend.abandon()

    def _sizes(self, part: str) -> dict[str, int]:
        backend, parameters = self._owner(critic=part == "critic")
        return {name: backend.shape(one).numel() * _BYTES[part] for name, one in parameters.items()}

    def _owner(self, critic: bool) -> tuple[Backend, Parameters]:
        if not critic:
            return self.policy, self.policy.network.body()
        backend = self.critic or self.policy
        own = backend.network.head() | ({} if backend is self.policy else backend.network.body())
        return backend, {_CRITIC + name: parameter for name, parameter in own.items()}


def _state_tensors(
    part: str,
    parameters: Parameters,
    weight: Callable[[torch.Tensor], torch.Tensor],
    optimizer_state: Callable[[torch.Tensor], Parameters],
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in parameters.items():
        if part != "optimizer":
            yield name, weight(parameter)
        if part != "model":
            yield from ((f"{name}/{key}", value) for key, value in optimizer_state(parameter).items())
