"""Times the update of one group of 8 as a prefix tree and as flat rows, on CPUs, and compares the gradients.

Run it from the checkout's root, as `python -m benchmarks.tree_vs_flat`. It exits with 1 if they differ.
"""

import random
import sys
import time
from collections.abc import Sequence

from benchmarks.shapes import group
from benchmarks.workload import MODEL
from rollmesh.learner.worker import LearnerWorker
from rollmesh.types import Sample
from tests.support.learning import distance, make_worker, tensors
from tests.support.vision import picture

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Without momentum, Adam's first moment is the last gradient. No sampler made the log-probs, so they have no limit.
_SETTINGS = "optim={betas: [0, 0.999], grad_clip: 0}", "learner.max_logprob_gap.float32=1000"


def compare(name: str, worker: LearnerWorker, samples: Sequence[Sample]) -> bool:
    gradients, walls, cpus, nodes = [], [], [], []
    for worker.team.branching in (True, False):
        worker.team.policy.network.forget_features()  # each pays for the screenshot once
        wall, cpu = time.monotonic(), time.process_time()
        worker.update(samples, lr=0.0, seed=0)
        walls.append(time.monotonic() - wall)
        cpus.append(time.process_time() - cpu)
        nodes.append(sum(len(one.tree) for one in worker.plan(worker.team.keyed(samples))))
        state = tensors(worker.state("optimizer"))
        gradients.append({key: value for key, value in state.items() if key.endswith("/exp_avg")})
    error = distance(*gradients)
    print(
        f"{name:20} tree {walls[0]:4.1f} s, flat {walls[1]:4.1f} s: {walls[1] / walls[0]:.1f}x; by CPU seconds "
        f"{cpus[1] / cpus[0]:.1f}x; by tokens {nodes[1] / nodes[0]:.1f}x; gradients differ by {error:.0e}",
        flush=True,
    )
    return error < 1e-4


def main() -> None:
    draw = random.Random(0)
    worker = make_worker(MODEL, *_SETTINGS)
    worker.update(group(draw, 250, 32), lr=0.0, seed=0)  # the first update also makes Adam's state
    equal = [compare("250 + 32 tokens", worker, group(draw, 250, 32))]
    equal += [compare("250 + 3 turns of 16", worker, group(draw, 250, 16, turns=3))]

    worker = make_worker(SEEING, *_SETTINGS, "model.freeze_vision=true")
    opening, images = [worker.team.policy.network.model.config.image_token_id], (picture(0, (512, 512)),)
    worker.update(group(draw, 8, 8, members=2, opening=opening, images=images), lr=0.0, seed=0)
    equal += [compare("screenshot + 64 + 32", worker, group(draw, 64, 32, opening=opening, images=images))]
    sys.exit(not all(equal))


if __name__ == "__main__":
    main()
