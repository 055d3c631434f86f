"""Times the update of one group of 8 as a prefix tree and as flat rows, on CPUs, and compares the gradients.

Run it from the checkout's root, as `python -m benchmarks.tree_vs_flat`. It exits with 1 if they differ.
"""

import random
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.shapes import group
from benchmarks.workload import MODEL
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models import cpu_kernels
from rollmesh.types import Sample
from tests.support.learning import distance, make_worker, tensors
from tests.support.vision import picture

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Without momentum, Adam's first moment is the last gradient. No sampler made the log-probs, so they have no limit.
_SETTINGS = "optim={betas: [0, 0.999], grad_clip: 0}", "learner.max_logprob_gap.float32=1000"
LIMIT = 1e-4
PAIRS = 3


class Update(NamedTuple):
    """`stepping` is the part of `seconds` that the optimizer took, which no layout changes."""

    seconds: float
    stepping: float
    nodes: int


def update(worker: LearnerWorker, samples: Sequence[Sample], branching: bool) -> tuple[Update, dict[str, Any]]:
    policy, stepping = worker.models.policy, []

    def timed_step(rates: Sequence[float], step: Any = policy.step) -> float:
        started = time.monotonic()
        norm = step(rates)
        stepping.append(time.monotonic() - started)
        return norm

    worker.models.branching = branching
    policy.network.forget_features()  # each pays for the screenshot once
    with mock.patch.object(policy, "step", timed_step):
        started = time.monotonic()
        worker.update(samples, lr=0.0, seed=0)
        seconds = time.monotonic() - started
    nodes = sum(len(one.tree) for one in worker.plan(worker.models.keyed(samples)))
    gradient = {key: value for key, value in tensors(worker.state("optimizer")).items() if key.endswith("/exp_avg")}
    return Update(seconds, sum(stepping), nodes), gradient


def pair(worker: LearnerWorker, samples: Sequence[Sample]) -> tuple[Update, Update, float]:
    """The tree's update, the flat one, and how far apart their gradients are."""
    (tree, by_tree), (flat, by_flat) = update(worker, samples, True), update(worker, samples, False)
    return tree, flat, distance(by_tree, by_flat)


def compare(name: str, worker: LearnerWorker, samples: Sequence[Sample]) -> bool:
    """The pair with the median speed counts, and the largest error."""
    pairs = sorted((pair(worker, samples) for _ in range(PAIRS)), key=lambda one: one[1].seconds / one[0].seconds)
    (tree, flat, _), error = pairs[PAIRS // 2], max(error for *_, error in pairs)
    passes = (flat.seconds - flat.stepping) / (tree.seconds - tree.stepping)
    print(
        f"{name:20} tree {tree.seconds:4.1f} s, flat {flat.seconds:4.1f} s: {flat.seconds / tree.seconds:.1f}x; "
        f"without the optimizer's {tree.stepping:.1f} s, {passes:.1f}x; by tokens {flat.nodes / tree.nodes:.1f}x; "
        f"gradients differ by {error:.0e}",
        flush=True,
    )
    if error >= LIMIT and cpu_kernels.prefers_onednn():  # it rounds more coarsely, which is no fault of the tree's
        with mock.patch.object(cpu_kernels, "prefers_onednn", lambda: False):
            *_, error = pair(worker, samples)
        print(f"{'':20} without oneDNN, by {error:.0e}", flush=True)
    return error < LIMIT


def main() -> None:
    draw = random.Random(0)
    worker = make_worker(MODEL, *_SETTINGS)
    worker.update(group(draw, 250, 32), lr=0.0, seed=0)  # the first update also makes Adam's state
    equal = [compare("250 + 32 tokens", worker, group(draw, 250, 32))]
    equal += [compare("250 + 3 turns of 16", worker, group(draw, 250, 16, turns=3))]

    worker = make_worker(SEEING, *_SETTINGS, "model.freeze_vision=true")
    opening, images = [worker.models.policy.network.model.config.image_token_id], (picture(0, (512, 512)),)
    worker.update(group(draw, 8, 8, members=2, opening=opening, images=images), lr=0.0, seed=0)
    equal += [compare("screenshot + 64 + 32", worker, group(draw, 64, 32, opening=opening, images=images))]
    sys.exit(not all(equal))


if __name__ == "__main__":
    main()
