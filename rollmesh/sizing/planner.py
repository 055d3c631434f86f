"""Estimates a job on some hardware, chooses its token budget, and finds the least costly settings that fit."""

import itertools
from collections.abc import Iterator
from typing import Any

from rollmesh.learner.microbatches import DEFAULT_BUDGET
from rollmesh.sizing.count import SECTIONS, Count, count
from rollmesh.sizing.estimate import SPARE, Estimate, dtype_on, estimate
from rollmesh.sizing.hardware import Hardware
from rollmesh.sizing.job import Job
from rollmesh.sizing.shape import shape_of

Changes = dict[str, Any]

BUDGETS = 32768, 16384, 8192, 4096, 2048, 1024
_CONTEXTS = 16384, 8192, 4096, 2048
_NOTHING = Count(0, 0, 0, *[dict.fromkeys(SECTIONS, 0)] * 3)
_LORA = {"model.lora_rank": 16}
_OFFLOADS: list[Changes] = [
    {},
    {"learner.offload_optimizer": True},
    {"learner.offload_optimizer": True, "learner.offload_parameters": True},
]


class Planner:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._counts: dict[Any, Count] = {}

    def estimate(self, job: Job, tokens: int | None = None) -> Estimate:
        """With passes of so many tokens; by default, of the longest episode or of the budget that the job sets."""
        learner = job.settings.learner
        tokens = tokens or max(job.model.context, learner.token_budget or 0)
        key = job.workers, job.model.adapter, learner.gradient_checkpointing, tokens
        if key not in self._counts:
            self._counts[key] = count(job, dtype_on(job, self._hardware), tokens)
        return estimate(job, self._hardware, self._counts[key], tokens)

    def budget(self, job: Job) -> int:
        """The job's own, or else the largest whose passes leave enough of the GPU free."""
        if job.settings.learner.token_budget:
            return job.settings.learner.token_budget

        if self.state_alone_overflows(job):
            return BUDGETS[-1]

        def fits(tokens: int) -> bool:
            updates = [phase for phase in self.estimate(job, tokens).phases if "update" in phase.name]
            return max(phase.gpu for phase in updates) <= (1 - SPARE) * self._hardware.card.bytes

        usual = BUDGETS.index(DEFAULT_BUDGET["cuda"])
        if fits(BUDGETS[usual]):
            retries = job.settings.learner.backend == "fsdp"
            return next(filter(fits, BUDGETS[: usual + 1])) if retries else BUDGETS[usual]
        return next(filter(fits, BUDGETS[usual + 1 : -1]), BUDGETS[-1])

    def remedy(self, job: Job) -> Changes | None:
        """Changes with which the job leaves enough to spare. What is learned changes only where nothing else helps."""
        contexts = [{"model.max_context": tokens} for tokens in _CONTEXTS if tokens < job.model.context]
        models = [{}] if job.model.adapter else [{}, _LORA]
        if job.settings.model.max_context:  # it was chosen, where the model's own limit is seldom needed
            groups = [[model] for model in models] + [[models[-1] | context for context in contexts]]
        else:
            groups = [[model | context for context in [{}, *contexts]] for model in models]
        for group in filter(None, groups):
            if self._can_fit(job, group[-1]):
                return self._cheapest(job, next(changes for changes in group if self._can_fit(job, changes)))
        return None

    def _can_fit(self, job: Job, changes: Changes) -> bool:
        return any(self._fitting(job, changes | way) for way in reversed([*self._ways(job, thrifty=True)]))

    def _cheapest(self, job: Job, changes: Changes) -> Changes | None:
        tries = (self._fitting(job, changes | way) for way in self._ways(job, thrifty=False))
        return next(filter(None, tries), None)

    def _ways(self, job: Job, thrifty: bool) -> Iterator[Changes]:
        """Ways to save memory that leave the result as it is, from the fastest. `thrifty` ones all recompute."""
        recompute = {"learner.gradient_checkpointing": True}
        spreads = [{}, *self._spreads(job)]
        for offload in _OFFLOADS:
            # With the weights on the host, one worker would do, and would leave the other GPUs idle.
            ordered = spreads[::-1] if "learner.offload_parameters" in offload else spreads
            for again, spread in itertools.product([recompute] if thrifty else [{}, recompute], ordered):
                yield offload | again | spread

    def _spreads(self, job: Job) -> Iterator[Changes]:
        """Work for the GPUs that the job leaves idle."""
        gpus = self._hardware.gpus * self._hardware.nodes
        apart = gpus - job.replicas * job.settings.engine.tensor_parallel
        if job.placement == "apart" and apart > job.workers:
            yield {"learner.workers": apart}
        if job.placement != "local" and gpus > job.workers and job.replicas and not job.settings.rollout.max_staleness:
            yield {"learner.workers": gpus, "cluster.placement": "colocated"}

    def _fitting(self, job: Job, changes: Changes) -> Changes | None:
        """The changes that differ from the job, and what the engine then needs; None if the job does not fit so."""
        context = changes.get("model.max_context", job.model.context)
        if (job.settings.learner.token_budget or 0) > context:
            changes = changes | {"learner.token_budget": context}
        if self.state_alone_overflows(job.changed(changes)):
            return None
        for engine in self._engines(job):
            changed = job.changed(changes | engine)
            if self._may_fit(changed) and not self.estimate(changed).shortages(SPARE):
                return {key: value for key, value in (changes | engine).items() if value != job.value(key)}
        return None

    def _engines(self, job: Job) -> Iterator[Changes]:
        yield {}
        hardware, engine = self._hardware, job.settings.engine
        heads = shape_of(job.model.folder, job.model.adapter).text.num_attention_heads
        shares = [{"engine.gpu_memory_utilization": share / 20} for share in range(17, 3, -1)]
        yield from shares
        for parts in (2, 4, 8):
            wider = engine.name != "transformers" and engine.tensor_parallel < parts <= hardware.gpus
            if wider and not heads % parts and job.replicas:
                yield from ({"engine.tensor_parallel": parts} | share for share in [{}, *shares])

    def _may_fit(self, job: Job) -> bool:
        """Whether it would if the learner held nothing. That takes no count."""
        gpus, engines = self._hardware.gpus * self._hardware.nodes, job.replicas * job.settings.engine.tensor_parallel
        has_gpus = engines <= job.workers if job.takes_turns else engines + job.workers <= gpus
        return has_gpus and not estimate(job, self._hardware, _NOTHING, 0).shortages(SPARE)

    def state_alone_overflows(self, job: Job) -> bool:
        """Saves a count where the answer is plain."""
        shape, learner, hardware = shape_of(job.model.folder, job.model.adapter), job.settings.learner, self._hardware
        least = 16 * (shape.parameters - shape.tower) if not job.model.adapter else shape.parameters // 2
        if learner.offload_parameters or learner.backend == "deepspeed":
            return bool(hardware.host_bytes) and least > hardware.nodes * (hardware.host_bytes or 0)
        return least > (1 - SPARE) * job.workers * hardware.card.bytes
