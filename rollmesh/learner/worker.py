"""One worker's part of the learner. Every worker is given the same calls, with the same arguments."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch

from rollmesh.algorithms.loss import (
    LossInputs,
    divergence,
    imitation_loss,
    importance,
    policy_loss,
    token_gradients,
    value_loss,
)
from rollmesh.algorithms.registry import find_loss
from rollmesh.config import Config
from rollmesh.config.schema import is_users
from rollmesh.errors import Disagreement
from rollmesh.learner.backend import rank_and_size, summed
from rollmesh.learner.budget import TokenBudget
from rollmesh.learner.lockstep import gathered
from rollmesh.learner.microbatches import DEFAULT_BUDGET, MicroBatch, plan_passes, split_minibatches
from rollmesh.learner.model_set import ModelSet
from rollmesh.learner.saving import ShardWriter
from rollmesh.learner.settings import LearnerSettings
from rollmesh.learner.stock import as_stock_model
from rollmesh.models.device import dtype_name
from rollmesh.models.info import ModelInfo
from rollmesh.models.weights import Chunk, Published, ShardSink, WeightSink
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.types import ForwardResult, Metrics, Sample

log = logging.getLogger(__name__)


@dataclass
class _Part:
    """`passes` were planned for `budget`. `old_logprobs` are those of all workers' tokens, for planning again."""

    samples: Sequence[Sample]
    terms: LossInputs
    passes: list[MicroBatch] = field(default_factory=list)
    budget: tuple[int, bool] | None = None
    old_logprobs: torch.Tensor | None = None


class _Scores(NamedTuple):
    """What the policy makes of a pass: three numbers by term; and, from a value head, the values by slot."""

    logprobs: torch.Tensor
    old_logprobs: torch.Tensor
    entropy: torch.Tensor
    values: list[torch.Tensor]


class _Tally:
    """Sums by name over this worker's tokens. All workers add the same names, so one collective totals them."""

    def __init__(self) -> None:
        self.sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.tensor(0.0))

    def add(self, **terms: torch.Tensor) -> None:
        for name, term in terms.items():
            self.sums[name] = self.sums[name] + term.detach().sum().float()

    def merge(self, other: "_Tally") -> None:
        self.add(**other.sums)

    def totals(self) -> dict[str, float]:
        return dict(zip(self.sums, summed(torch.stack(list(self.sums.values()))).tolist(), strict=True))


class LearnerWorker:
    def __init__(self, model: ModelInfo, config: LearnerSettings | Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self._loss = find_loss(config.algorithm)
        self.models = ModelSet(model, config, device)
        mode = config.algorithm.importance
        self._weighs_all = mode == "all" or (mode == "auto" and self.models.dtype != torch.float32)
        tokens = config.learner.token_budget or DEFAULT_BUDGET[device.type]
        self.budget = TokenBudget(tokens, self.models.abandon if config.learner.backend == "fsdp" else None)
        self._open_state: Iterator[Chunk] = iter(())
        self._frozen_shards: list[object] | None = None
        self.writer = ShardWriter(self.models, device.type)

    def describe(self) -> str:
        learner, layout = self.config.learner, "prefix trees" if self.models.branching else "flat rows"
        backend = f"ZeRO-{learner.zero_stage}, " if learner.backend == "deepspeed" else ""
        return f"{self.device.type}, {dtype_name(self.models.dtype)}, {backend}{layout}"

    @torch.no_grad()
    def forward(self, samples: Sequence[Sample]) -> list[ForwardResult]:
        """The critic's values, and the reference's and the teacher's log-probs, where the run has those."""
        models = self.models
        lengths = [len(sample.sampled) for sample in samples]

        def by_sample(measure: Callable[[MicroBatch], torch.Tensor], teacher: bool = False) -> list[tuple[float, ...]]:
            plan = partial(self.plan, models.keyed(samples, teacher))
            found = self.budget.fit(plan, lambda passes: self._by_token(passes, sum(lengths), measure))
            return [tuple(part.tolist()) for part in found.split(lengths)]

        values: list[tuple[float, ...]] = [()] * len(samples)
        reference = taught = values
        if critic := models.critic:
            values = by_sample(lambda one: one.through(critic.forward)[-1][one.term_slots])
        if models.has_reference:
            with models.as_reference() as frozen:
                reference = by_sample(lambda one: one.through(frozen.forward)[0])
        if teacher := models.teacher:
            taught = by_sample(lambda one: one.through(teacher.forward)[0], teacher=True)
        return list(map(ForwardResult, values, reference, taught))

    @torch.no_grad()
    def compare_with_stock(self, samples: Sequence[Sample]) -> None:
        """Raises `Disagreement` unless the samples' log-probs, and the learner's own, are the stock model's."""
        samples = self.models.keyed(samples)
        policy, sampled = self.models.policy, torch.tensor([value for sample in samples for value in sample.logprobs])

        def logprobs(passes: Sequence[MicroBatch]) -> torch.Tensor:
            return self._by_token(passes, len(sampled), lambda one: one.through(policy.forward)[0])

        own = self.budget.fit(partial(self.plan, samples), logprobs)
        with as_stock_model(policy.network):
            stock = self.budget.fit(partial(plan_passes, samples, 1, False, *rank_and_size(), self.device), logprobs)
        length, precision = max(len(sample.context) for sample in samples), dtype_name(self.models.dtype)
        limit = getattr(self.config.learner.max_logprob_gap, precision)
        for who, found, remedy in (
            ("learner", own, "learner.packing=flat, or a lower model.max_context"),
            ("sampler", sampled, "another engine.name, or a lower model.max_context"),
        ):
            gap = (found - stock).abs().mean().item()
            log.info("the %s differs from the stock model by %g a token, at up to %d tokens", who, gap, length)
            if not gap <= limit:
                raise Disagreement(
                    f"the {who} does not compute this model as Transformers does under eager attention: on prompts of "
                    f"up to {length} tokens, their log-probs differ by {gap:.2g} a token, and "
                    f"learner.max_logprob_gap.{precision} allows {limit:g}. No episode was played. Try {remedy}"
                )

    def update(self, samples: Sequence[Sample], lr: float, seed: int, critic_only: bool = False) -> Metrics:
        """Train on a batch. Some of what was played must be from the present weights, to show the sampler has them."""
        config, models = self.config, self.models
        minibatches, unmoved = self._split(models.keyed(samples), seed)
        pace = lr / config.optim.lr if config.optim.lr else 1.0  # the critic follows the policy's schedule
        critic_lr = pace * (config.optim.lr if config.critic.lr is None else config.critic.lr)
        lr, head_lr = 0.0 if critic_only else lr, pace * config.critic.head_lr

        # Each token's log-prob before any optimizer step is its ratio's base, and is compared with the sampler's.
        # The first mini-batch gets that from its own training pass; the others need a pass beforehand.
        before, during = _Tally(), _Tally()
        for part in minibatches[1:] + unmoved:
            self._run(self._score_only, part, before, during)
        played = [sample for sample in samples if not (sample.imitation or sample.reused)]
        norms: list[float] = []
        critic_norms: list[float] = []
        for part in minibatches * config.algorithm.epochs:
            if self._loss_spans_passes(moved=bool(norms)):
                self._run(partial(self._train_policy_at_once, seed=seed + len(norms)), part, before, during)
            else:
                self._run(self._train_policy, part, before, during)
            if not norms:
                first = before.totals()
                gap = first["gap"] / first["fresh"] if first["fresh"] else math.nan
                if compared := first["fresh"] or (played and not any(sample.recovered for sample in played)):
                    self._check_gap(gap)
            norms.append(self.budget.step(partial(models.policy.step, [lr, head_lr])))
            if models.critic and models.critic is not models.policy:
                self._run(self._train_critic, part, before, during)
                critic_norms.append(self.budget.step(partial(models.critic.step, [critic_lr, head_lr])))

        sums, tokens = during.totals(), first["tokens"]
        means: Metrics = {name: sums[name] / len(norms) for name in ("loss", "value_loss") if name in sums}
        means |= {name: first[name] / tokens for name in ("entropy", "kl", "over_cap") if name in first and tokens}
        if imitated := sum(len(sample.sampled) for sample in samples if sample.imitation):
            means |= {"imitation_loss": first["cross_entropy"] / imitated, "imitated_tokens": imitated}
        means |= {"critic_grad_norm": _finite_mean(critic_norms)} if critic_norms else {}
        if tokens and not is_users(config.algorithm.loss):
            means["clip_fraction"] = sums["clipped"] / (tokens * config.algorithm.epochs)
        return {
            **{f"train/{name}": value for name, value in means.items()},
            "train/grad_norm": _finite_mean(norms),
            **({"train/logprob_gap": gap} if compared else {}),
            "train/lr": lr,
            "train/tokens": int(tokens),
            "train/token_budget": self.budget.tokens,
            "train/skipped_updates": sum(not math.isfinite(norm) for norm in norms + critic_norms),
        }

    def plan(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        trunks = self.budget.trunks and self.models.takes_trunks
        return plan_passes(samples, self.budget.tokens, self.models.branching, *rank_and_size(), self.device, trunks)

    def weights(self) -> Iterator[Chunk]:
        return self.models.weights()

    def publish(self, sink: WeightSink, version: int) -> None:
        chunks = self.weights()
        try:
            if rank_and_size()[0] == 0:
                sink.publish(version, map(partial(Published, version=version), chunks))
        finally:
            for _ in chunks:  # gathering a tensor takes every worker, even once the sink has failed
                pass

    def publish_shard(self, sink: ShardSink, ticket: str, version: int) -> None:
        """Frozen tensors are put once, and each later version refers to those."""
        if self._frozen_shards is None:
            self._frozen_shards = list(map(sink.put, self.models.weight_shards(frozen=True)))
        trained = [sink.put(Published(chunk, version)) for chunk in self.models.weight_shards(frozen=False)]
        sink.add_shard(ticket, *rank_and_size(), self._frozen_shards + trained)

    def state(self, part: str) -> Iterator[Chunk]:
        return self.models.state(part)

    def open_state(self, part: str) -> None:
        """For a caller in another process, which then takes `state` a chunk at a time from `next_state`."""
        self._open_state = self.state(part)

    def next_state(self) -> Chunk | None:
        return next(self._open_state, None)

    def restore(self, chunk: Chunk) -> None:
        self._frozen_shards = None
        self.models.restore(chunk)

    def sees(self, checkpoint: Checkpoint, manifest: bytes) -> bool:
        """Whether all workers do."""
        return all(gathered(checkpoint.is_here(manifest)))

    def load(self, checkpoint: Checkpoint, chunk_name: str) -> None:
        for chunk in checkpoint.chunks(chunk_name):
            self.restore(chunk)

    def offload(self, away: bool) -> None:
        self.models.offload(away)

    def _by_token(
        self, passes: Sequence[MicroBatch], tokens: int, measure: Callable[[MicroBatch], torch.Tensor]
    ) -> torch.Tensor:
        """What all workers measure, in the order of the samples' tokens."""
        found = torch.zeros(tokens, device=self.device)
        for microbatch in passes:
            found[microbatch.term_places] = measure(microbatch)
        return summed(found).cpu()

    def _split(self, samples: Sequence[Sample], seed: int) -> tuple[list[_Part], list[_Part]]:
        """The mini-batches; and what needs no backward pass, such as a group whose episodes all scored alike."""
        algorithm, kl = self.config.algorithm, self.config.kl
        imitated = [sample for sample in samples if sample.imitation]
        samples = [sample for sample in samples if not sample.imitation]
        trained = [sample for sample in samples if not sample.probe]
        always = algorithm.entropy_coef or self.models.critic or (kl.coef and kl.where == "loss")
        always = always or is_users(algorithm.loss)  # it may have a gradient where the advantage is 0
        moving = {sample.group for sample in trained if always or sample.advantage}
        episodes = len({(sample.group, sample.episode) for sample in trained or imitated})
        count = -(-episodes // algorithm.minibatch_episodes) if algorithm.minibatch_episodes else algorithm.minibatches
        if algorithm.minibatch_turns:
            count = -(-len(trained or imitated) // algorithm.minibatch_turns)

        def part(own: list[Sample], among: Sequence[Sample]) -> _Part:
            terms = LossInputs.of(own, among, algorithm.loss_mean, self.device, self.config.loss_scale)
            return _Part(own, replace(terms, weighed=terms.trained) if self._weighs_all else terms)

        wholes = split_minibatches(trained, count, seed)
        shares = split_minibatches(imitated, len(wholes) or count, seed)
        minibatches = [
            part([sample for sample in whole if sample.group in moving] + share, whole + share)
            for whole, share in itertools.zip_longest(wholes, shares, fillvalue=list[Sample]())
        ]
        rest = [sample for sample in samples if sample.probe or not (sample.group in moving or sample.reused)]
        return minibatches, [part(rest, rest)] if rest else []

    def _passes(self, part: _Part) -> list[MicroBatch]:
        if part.budget != (budget := (self.budget.tokens, self.budget.trunks)):
            part.passes, part.budget = self.plan(part.samples), budget
            if part.old_logprobs is not None:
                for microbatch in part.passes:
                    microbatch.old_logprobs = part.old_logprobs.to(self.device)[microbatch.term_places]
        return part.passes

    def _run(self, work: Callable[[_Part, _Tally, _Tally], None], part: _Part, before: _Tally, during: _Tally) -> None:
        """Only the attempt that does not run out of memory counts."""

        def attempt(passes: list[MicroBatch]) -> tuple[_Tally, _Tally, torch.Tensor]:
            own_before, own_during = _Tally(), _Tally()
            work(part, own_before, own_during)
            return own_before, own_during, self._by_token(passes, len(part.terms.weight), attrgetter("old_logprobs"))

        own_before, own_during, part.old_logprobs = self.budget.fit(partial(self._passes, part), attempt)
        before.merge(own_before)
        during.merge(own_during)

    @torch.no_grad()
    def _score_only(self, part: _Part, before: _Tally, during: _Tally) -> None:
        for microbatch in part.passes:
            self._score(microbatch, part.terms[microbatch.term_places], before)

    def _loss_spans_passes(self, moved: bool) -> bool:
        """Whether a token's loss may depend on other tokens. Until the weights have `moved`, GSPO's ratios are 1."""
        name = self.config.algorithm.loss
        return is_users(name) or (name == "gspo" and moved)

    def _train_policy(self, part: _Part, before: _Tally, during: _Tally) -> None:
        config = self.config
        for microbatch in part.passes:
            terms = part.terms[microbatch.term_places]
            logprobs, old_logprobs, entropy, values = self._score(microbatch, terms, before)
            losses, clipped = policy_loss(
                logprobs, old_logprobs, entropy, terms, config.algorithm, config.kl, self._loss
            )
            loss = losses @ terms.weight + imitation_loss(logprobs, terms)
            during.add(loss=loss, clipped=clipped)
            self._backward(loss, values, microbatch, terms, during)

    def _train_policy_at_once(self, part: _Part, before: _Tally, during: _Tally, seed: int) -> None:
        """Every worker calls the loss on the whole mini-batch, and then sends its own tokens' gradients backwards.

        Only one pass's activations fit, so passes run twice: without gradients, and later with them. One that
        shares no trunk is spared that.
        """
        table = torch.zeros(3, len(part.terms.weight), device=self.device)
        once = next((one for one in part.passes if not one.trunk), None)
        for microbatch in sorted(part.passes, key=lambda one: one is once):
            with torch.set_grad_enabled(microbatch is once):
                scores = self._score(microbatch, part.terms[microbatch.term_places], before)
            table[:, microbatch.term_places] = torch.stack(
                [scores.logprobs, scores.old_logprobs, scores.entropy]
            ).detach()
        logprobs, old_logprobs, entropy = summed(table)
        found = token_gradients(logprobs, old_logprobs, entropy, part.terms, self.config, self._loss, seed)
        for microbatch in sorted(part.passes, key=lambda one: one is not once):
            places, terms = microbatch.term_places, part.terms[microbatch.term_places]
            if microbatch is not once:
                scores = self._score(microbatch, terms, before)
            imitation = imitation_loss(scores.logprobs, terms)
            during.add(loss=found.losses[places] @ terms.weight + imitation, clipped=found.clipped[places])
            loss = scores.logprobs @ found.logprobs[places] + scores.entropy @ found.entropy[places] + imitation
            self._backward(loss, scores.values, microbatch, terms, during)

    def _backward(
        self, loss: torch.Tensor, values: list[torch.Tensor], one: MicroBatch, terms: LossInputs, during: _Tally
    ) -> None:
        if values:
            loss = loss + self.config.critic.coef * self._value_loss(values[0], one, terms, during)
        one.backward(loss * rank_and_size()[1], self.models.policy.backward)  # backends average; we want the sum

    def _train_critic(self, part: _Part, before: _Tally, during: _Tally) -> None:
        critic = self.models.critic
        assert critic
        for microbatch in part.passes:
            (values,) = microbatch.through(critic.forward)
            loss = self._value_loss(values, microbatch, part.terms[microbatch.term_places], during)
            microbatch.backward(loss * rank_and_size()[1], critic.backward)

    def _value_loss(self, values: torch.Tensor, one: MicroBatch, terms: LossInputs, during: _Tally) -> torch.Tensor:
        loss = value_loss(values[one.term_slots], terms, self.config.critic.clip) @ terms.weight
        during.add(value_loss=loss)
        return loss

    def _score(self, one: MicroBatch, terms: LossInputs, before: _Tally) -> _Scores:
        config = self.config
        entropy_grad = config.algorithm.entropy_coef != 0 or self._loss.takes("entropy")
        logprobs, entropy, *values = one.through(self.models.policy.forward, entropy_grad)
        if one.old_logprobs is None:
            old_logprobs, fresh, trained = logprobs.detach(), ~terms.stale, terms.trained
            one.old_logprobs = old_logprobs
            before.add(gap=(old_logprobs - terms.rollout_logprobs)[fresh].abs(), fresh=fresh)
            before.add(entropy=entropy[trained], tokens=trained)
            before.add(cross_entropy=-old_logprobs * (terms.imitation != 0))
            if self.models.has_reference:
                before.add(kl=divergence(old_logprobs, terms.reference, config.kl)[trained])
            if config.rollout.max_staleness or self._weighs_all:
                before.add(over_cap=importance(old_logprobs, terms, config.algorithm)[1])
        return _Scores(logprobs, one.old_logprobs, entropy, values)

    def _check_gap(self, gap: float) -> None:
        precision = dtype_name(self.models.dtype)
        limit = getattr(self.config.learner.max_logprob_gap, precision)
        if not gap <= limit:
            raise Disagreement(
                f"the sampler's log-probs differ from the learner's by {gap:.2g} a token, and "
                f"learner.max_logprob_gap.{precision} allows {limit:g}. The engine holds other weights than the "
                "learner (an update or a cache reset did not take effect), or it computes this model differently. "
                "Nothing was trained on this batch; engine.name=transformers shows whether the engine is at fault"
            )


def _finite_mean(norms: Sequence[float]) -> float:
    finite = [norm for norm in norms if math.isfinite(norm)]
    return sum(finite) / len(finite) if finite else math.nan
