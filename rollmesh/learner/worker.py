"""One worker's part of the learner. Every worker is given the same calls, with the same arguments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from rollmesh.algorithms.loss import clipped_loss
from rollmesh.config.schema import AlgorithmConfig, LearnerConfig, OptimConfig
from rollmesh.errors import Disagreement, InputError
from rollmesh.hardware import dtype_name, pick_dtype
from rollmesh.kernels import speed_up_linears
from rollmesh.learner import sharding
from rollmesh.learner.attention import takes_trees
from rollmesh.learner.passes import Pass, plan_passes, split_minibatches
from rollmesh.learner.vision import Vision
from rollmesh.models import ModelInfo, load_pretrained
from rollmesh.types import Metrics, Sample
from rollmesh.weights import Chunk, from_chunk, to_chunks

_DEFAULT_BUDGET = {"cpu": 768, "cuda": 8192}


@dataclass
class _Tally:
    """Sums over this worker's tokens, in one tensor so that one collective totals them."""

    values: torch.Tensor

    def add(self, *terms: torch.Tensor) -> None:
        self.values += torch.stack([term.detach().sum().float() for term in terms])

    def means(self, tokens: int) -> list[float]:
        return (sharding.summed(self.values.clone()) / tokens).tolist()


class LearnerWorker:
    def __init__(
        self,
        model: ModelInfo,
        config: LearnerConfig,
        algorithm: AlgorithmConfig,
        optim: OptimConfig,
        device: torch.device,
    ) -> None:
        self.config, self.algorithm, self.optim, self.device = config, algorithm, optim, device
        self.dtype = pick_dtype(model.dtype, device)
        self.model = load_pretrained(model.local_folder(), torch.float32)
        self.vision = Vision(model, self.model, model.freeze_vision) if model.image_token else None
        if device.type == "cpu":
            speed_up_linears(self.model)
        self.branching = config.packing != "flat" and takes_trees(self.model)
        if config.packing == "tree" and not self.branching:
            raise InputError(f"learner.packing: {model.name} computes a tree differently from its rows; use flat")
        if config.gradient_checkpointing:
            sharding.recompute_blocks(self.model)
        sharding.shard(self.model, device, self.dtype)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), optim.lr, optim.betas, optim.eps, optim.weight_decay, fused=True
        )

    def describe(self) -> str:
        return f"{self.device.type}, {dtype_name(self.dtype)}, {'prefix trees' if self.branching else 'flat rows'}"

    def update(self, samples: Sequence[Sample], lr: float, seed: int) -> Metrics:
        """Train on a batch that was sampled with the present weights."""
        self.optimizer.param_groups[0]["lr"] = lr
        if self.vision:
            self.vision.forget_keys()
            samples = [replace(one, context=self.vision.keys(one.context, one.images)) for one in samples]
        parts = split_minibatches(samples, self.algorithm.minibatches, seed)
        # Where a group's episodes all scored alike, its gradient is zero, and it needs no backward pass.
        moving = {sample.group for sample in samples if sample.advantage or self.algorithm.entropy_coef}
        still = [sample for sample in samples if sample.group not in moving]
        minibatches = [
            (self.plan([one for one in part if one.group in moving]), sum(len(one.sampled) for one in part))
            for part in parts
        ]
        tokens = sum(count for _, count in minibatches)

        # Each token's log-prob before any optimizer step anchors its ratio and is compared with the sampler's.
        # The first mini-batch gets that from its own training pass; the others need a pass beforehand.
        before, during = self._tally(2), self._tally(2)
        with torch.no_grad():
            for passes, _ in minibatches[1:] + ([(self.plan(still), 0)] if still else []):
                for one in passes:
                    self._score(one, before)
        norms: list[float] = []
        for passes, count in minibatches * self.algorithm.epochs:
            self.backward(passes, count, before, during)
            if not norms:
                gap, entropy = before.means(tokens)
                self._check_gap(gap)
            norms.append(self._step())

        loss, clipped = during.means(tokens * self.algorithm.epochs)
        finite = [norm for norm in norms if math.isfinite(norm)]
        return {
            "train/loss": loss,
            "train/entropy": entropy,
            "train/grad_norm": sum(finite) / len(finite) if finite else math.nan,
            "train/logprob_gap": gap,
            "train/clip_fraction": clipped,
            "train/lr": lr,
            "train/tokens": tokens,
            "train/skipped_updates": len(norms) - len(finite),
        }

    def plan(self, samples: Sequence[Sample]) -> list[Pass]:
        budget = self.config.token_budget or _DEFAULT_BUDGET[self.device.type]
        return plan_passes(samples, budget, self.branching, *sharding.rank_and_size(), self.device)

    def backward(
        self, passes: Sequence[Pass], tokens: int, before: _Tally | None = None, during: _Tally | None = None
    ) -> None:
        """Accumulate the gradient of the mean loss over `tokens`, the mini-batch's count on all workers together."""
        _, workers = sharding.rank_and_size()
        for one in passes:
            logprobs, old_logprobs, entropy = self._score(one, before)
            loss, clipped = clipped_loss(logprobs, old_logprobs, one.term_advantages, entropy, self.algorithm)
            (loss.sum() * (workers / tokens)).backward()  # FSDP averages over workers, and we want their sum
            if during:
                during.add(loss, clipped)

    def weights(self) -> Iterator[Chunk]:
        """The weights as the sampler takes them."""
        return self._chunks((name, value.detach().to(self.dtype)) for name, value in self.model.named_parameters())

    def state(self, part: str) -> Iterator[Chunk]:
        """Whole float32 tensors of the "model" or the "optimizer", the same for any number of workers."""
        parameters = self.model.named_parameters()
        if part == "model":
            return self._chunks((name, value.detach()) for name, value in parameters)
        state = self.optimizer.state
        return self._chunks((f"{name}/{key}", item) for name, p in parameters for key, item in state[p].items())

    @torch.no_grad()
    def restore(self, chunk: Chunk) -> None:
        """Take back one chunk of `state`."""
        parameters = dict(self.model.named_parameters())
        self._forget_features()
        for name, value in from_chunk(chunk):
            name, _, key = name.partition("/")
            parameter = parameters.get(name)
            if parameter is None or (key != "step" and parameter.shape != value.shape):
                raise InputError(f"the checkpoint is of another model than model.path: its {name} does not fit")
            if not key:
                parameter.copy_(sharding.laid_out_like(value, parameter))
            elif key == "step":
                self.optimizer.state[parameter][key] = value.to(parameter.device, copy=True)
            else:
                self.optimizer.state[parameter][key] = sharding.laid_out_like(value, parameter)

    def offload(self, away: bool) -> None:
        """Move weights and optimizer state to the host while the sampler has the GPU, or bring them back."""
        target = torch.device("cpu") if away else self.device
        self._forget_features()
        states = [self.optimizer.state.pop(parameter, {}) for parameter in self.model.parameters()]
        self.model.to(target)
        parameters = self.optimizer.param_groups[0]["params"] = list(self.model.parameters())  # they may be new objects
        for parameter, state in zip(parameters, states, strict=True):
            self.optimizer.state[parameter] = {key: value.to(target) for key, value in state.items()}
        del states
        torch.cuda.empty_cache()

    def _forget_features(self) -> None:
        if self.vision:
            self.vision.forget_features()

    def _score(self, one: Pass, before: _Tally | None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        logprobs, entropy = one.score(
            self.model, self.vision, self.dtype, entropy_grad=self.algorithm.entropy_coef != 0
        )
        if one.term_old_logprobs is None:
            one.term_old_logprobs = logprobs.detach()
            if before:
                before.add((logprobs - one.term_sampler_logprobs).abs(), entropy)
        return logprobs, one.term_old_logprobs, entropy

    def _check_gap(self, gap: float) -> None:
        precision = dtype_name(self.dtype)
        limit = getattr(self.config.max_logprob_gap, precision)
        if not gap <= limit:
            self.optimizer.zero_grad()
            raise Disagreement(
                f"the sampler's log-probs differ from the learner's by {gap:.2g} a token, and "
                f"learner.max_logprob_gap.{precision} allows {limit:g}. The engine holds other weights than the "
                "learner (an update or a cache reset did not take effect), or it computes this model differently. "
                "Nothing was trained on this batch; engine.name=transformers shows whether the engine is at fault"
            )

    def _step(self) -> float:
        """One optimizer step, unless the gradient is not finite. Returns the norm before clipping."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        total = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        norm = sharding.gathered(total).item()
        if math.isfinite(norm):
            if 0 < self.optim.grad_clip < norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.optim.grad_clip, total)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _tally(self, size: int) -> _Tally:
        return _Tally(torch.zeros(size, device=self.device))

    def _chunks(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[Chunk]:
        return to_chunks((name, sharding.gathered(tensor)) for name, tensor in tensors)
