"""Counts the tensors of the real learner, as the first of its workers, from a model's config alone.

It needs a process of its own, since it joins a group of workers that do not exist.
"""

import gc
import io
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from transformers import AutoConfig

from rollmesh.learner.microbatches import SLICE
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models import cpu_kernels
from rollmesh.models.image_processor import Processor
from rollmesh.models.torch_compat import imagined_workers
from rollmesh.sizing.depths import few_layers, with_layers
from rollmesh.sizing.hollow import Ledger, Moment, hollow
from rollmesh.sizing.job import Job
from rollmesh.types import ForwardResult, Image, Sample

_BY_CHUNKS = "publishing", "saving"
SECTIONS = "start", "passes", "step", *_BY_CHUNKS


@dataclass(frozen=True)
class Count:
    """One worker's bytes. Its state is `weights`, `gradients` and Adam's `moments`.

    `whole` is the peak of each section, from the second update on. `without_moments` is that peak where the moments
    are elsewhere or not yet made, and `without_state` where all the state is elsewhere.
    """

    weights: int
    gradients: int
    moments: int
    whole: dict[str, int]
    without_moments: dict[str, int]
    without_state: dict[str, int]


@dataclass(frozen=True)
class _Record:
    """A `Count` before the peaks of each section's moments are reduced to one."""

    state: list[int]
    peaks: list[dict[Moment, int]]


def compute_as_a_gpu_does() -> None:
    """For the rest of this process."""
    SLICE["cpu"] = SLICE["cuda"]
    cpu_kernels.linear = torch.nn.functional.linear  # type: ignore[assignment]


def count(job: Job, dtype: str, tokens: int, all_layers: bool = False) -> Count:
    """For passes of so many tokens. Offloading and the backend are left to the caller.

    Each moment's memory grows evenly with the layers, so two shallow models tell what a deep one holds.
    """
    torch.set_num_threads(1)  # what is computed is too small to share
    config = AutoConfig.from_pretrained(job.model.folder)
    depth = config.get_text_config().num_hidden_layers
    shallow = None if all_layers or job.settings.critic.path or job.settings.teacher.path else few_layers(config)
    record = _record(job, config, shallow[0] if shallow else depth, dtype, tokens)
    if shallow:
        deeper = _record(job, config, shallow[1], dtype, tokens)
        record = _extended(record, deeper, (depth - shallow[0]) / (shallow[1] - shallow[0]))
    whole, without_moments, without_state = (
        {name: max((held for (section, *_), held in peaks.items() if section == name), default=0) for name in SECTIONS}
        for peaks in record.peaks
    )
    weights, gradients, moments = record.state
    return Count(weights, gradients, moments, whole, without_moments, without_state)


def _extended(first: _Record, second: _Record, times: float) -> _Record:
    def line(one: int, other: int) -> int:
        return round(one + (other - one) * times)

    state = list(map(line, first.state, second.state))
    weights, _, moments = (whole - shallow for whole, shallow in zip(state, second.state, strict=True))
    peaks = []
    for one, other, more in zip(first.peaks, second.peaks, (weights + moments, weights, 0), strict=True):
        lines = {moment: line(one[moment], other[moment]) for moment in one.keys() & other.keys()}
        # These hold one chunk at a time, whose size depends on where a model's tensors happen to end.
        peaks.append(lines | {moment: other[moment] + more for moment in other if moment[0] in _BY_CHUNKS})
    return _Record(state, peaks)


def _record(job: Job, config: Any, layers: int, dtype: str, tokens: int) -> _Record:
    plain = job.changed(
        {
            "learner.backend": "fsdp",
            "learner.offload_optimizer": False,
            "learner.offload_parameters": False,
            "learner.packing": "auto",
            "learner.token_budget": tokens,
            "algorithm.epochs": 1,
            "algorithm.minibatches": 1,
            "algorithm.minibatch_episodes": None,
            "algorithm.minibatch_turns": None,
        }
    )
    limits = plain.settings.learner.max_logprob_gap.model_copy(update={dtype: float("inf")})
    plain = plain.changed({"learner.max_logprob_gap": limits})
    batches = [_batch(job, 2, pictures=False), _batch(job, tokens, pictures=True)]
    gc.collect()
    with _folder(job.model.folder, with_layers(config, layers)) as folder, imagined_workers(job.workers):
        model = replace(plain.model, folder=folder, dtype=dtype, weightless=True)
        with hollow() as ledger:
            worker = LearnerWorker(model, plain.settings, torch.device("cpu"))
            gc.collect()  # such as a critic's own output layer, which never reaches the GPU
            return _train(worker, batches, ledger)


def _train(worker: LearnerWorker, batches: list[list[Sample]], ledger: Ledger) -> _Record:
    gradients: set[int] = set()
    moments: set[int] = set()
    most_gradients = 0

    def before_step(optimizer: Any, *_: Any) -> None:
        nonlocal most_gradients
        own = _storages(ledger, [weight.grad for group in optimizer.param_groups for weight in group["params"]])
        gradients.update(own)
        most_gradients = max(most_gradients, ledger.size(own))
        ledger.begin("step")

    def after_step(optimizer: Any, *_: Any) -> None:
        moments.update(_storages(ledger, [value for state in optimizer.state.values() for value in state.values()]))
        ledger.section = "passes"

    models = worker.models
    ledger.begin("passes")
    with register_optimizer_step_pre_hook(before_step), register_optimizer_step_post_hook(after_step):
        for samples in batches:  # the first only makes the moments
            worker.update(samples, lr=0.0, seed=0)
    ledger.begin("publishing")
    deque(worker.weights(), maxlen=0)
    ledger.begin("saving")
    deque(worker.state("optimizer"), maxlen=0)
    backends = filter(None, [models.policy, models.critic, models.reference, models.teacher])
    weights = _storages(ledger, [weight for backend in backends for weight in backend.network.parameters()])
    peaks = [ledger.peaks(without) for without in (set(), moments, weights | gradients | moments)]
    return _Record([ledger.size(weights), most_gradients, ledger.size(moments)], peaks)


def _storages(ledger: Ledger, tensors: list[Any]) -> set[int]:
    parts = (t.to_local() if hasattr(t, "to_local") else t for t in tensors if t is not None)
    return {ledger.enter(part.untyped_storage(), "state") for part in parts}


def _batch(job: Job, tokens: int, pictures: bool) -> list[Sample]:
    """Two passes for each worker, since the second meets the first one's gradients. The second has the pictures."""
    images, marks, taken = _pictures(job, tokens - 3) if pictures and job.pictures else ((), (), 0)
    samples = []
    for number in range(2 * job.workers):
        later = number >= job.workers
        free = max(1, tokens - 1 - (1 + taken if later else 0))
        length = min(free, 2 * SLICE["cpu"])  # logits are made a slice at a time, so more would add next to nothing
        context = (number % 64, number // 64, *(marks if later else ()), *(1,) * (free - length))
        zeros = (0.0,) * length
        reading = ForwardResult(zeros, zeros)
        shown = images if later else ()
        samples.append(Sample(context, (1,) * length, zeros, 1.0, 1.0, number, 0, shown, reading, zeros))
    return samples


def _pictures(job: Job, room: int) -> tuple[tuple[Image, ...], tuple[int, ...], int]:
    """Those that fit in so many tokens, the ids that stand for them, and the tokens that they take."""
    processor, size = Processor(job.model), job.pictures[0]
    length = len(processor.expansion(size)[0])
    # A frozen tower keeps nothing of one picture while it reads the next.
    number = min(1 if job.model.freeze_vision else len(job.pictures), room // length)
    images = tuple(Image(str(index), size, _png(size)) for index in range(number))
    return images, (processor.image_id,) * number, number * length


@cache
def _png(size: tuple[int, int]) -> bytes:
    PIL.Image.new("RGB", size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@contextmanager
def _folder(source: str, config: Any) -> Iterator[str]:
    """The model's small files, with another config."""
    with tempfile.TemporaryDirectory(prefix="rollmesh-plan-") as folder:
        config.save_pretrained(folder)
        for file in Path(source).iterdir():
            if file.name != "config.json" and "safetensors" not in file.name:
                os.symlink(file.absolute(), Path(folder, file.name))
        yield folder
