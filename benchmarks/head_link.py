"""Counts the bytes on the head's link, while two workers on two other hosts publish and save at every step.

Run it from the checkout's root, as `python -m benchmarks.head_link`. It needs `unshare` and `ip`. The hosts share the
run folder, by a way that does not pass the head. All of Ray's own traffic counts too.
"""

import itertools
import os
from contextlib import ExitStack

import psutil

from benchmarks.report import RUNS, enclose, reported, say, spread
from benchmarks.workers import in_new_process, write_model
from benchmarks.workload import MODEL
from tests.support import hosts
from tests.support.commands import Cluster


def through_head() -> int:
    """The bridge counts what the head sends and receives, and not what it forwards."""
    counts = psutil.net_io_counters(pernic=True)["hosts"]
    return counts.bytes_sent + counts.bytes_recv


def main() -> None:
    os.environ.update(hosts.VARIABLES)
    enclose("benchmarks.head_link")
    with reported("head-link-") as folder, ExitStack() as stack:
        model, run = in_new_process(write_model, folder / "model", MODEL), folder / "run"
        hosts.make_network()
        cluster = stack.enter_context(Cluster(hosts.HEAD).started(cpus=0))
        for _ in range(2):  # each with a worker and a replica
            stack.enter_context(hosts.Host().started(cluster, [cluster.scratch], gpus=1, object_store=2**31))
        settings = [
            f"model.path={model}",
            "tasks.quick={env: benchmarks.workload:Waits, max_turns: 1, config: {seconds: 0}}",
            "rollout={n: 4, groups: 1, max_tokens: 2}",
            "engine={name: transformers, cache_gib: 0.05, replicas: 2}",
            "learner.workers=2",
            "eval.every=0",
            f"run={{dir: {run}, steps: {RUNS + 2}, save_every: 1, keep: 1}}",
        ]
        readings = []
        with cluster.train(*settings) as command:
            for step in range(1, RUNS + 2):
                command.wait_to_say(f"step-{step:06d}")
                readings.append(through_head())
            assert command.status() == 0
        files = list(run.glob("checkpoints/*/*.safetensors"))
        moved = sum(path.stat().st_size * (1 + path.name.startswith("model")) for path in files)
        shares = [100 * (after - before) / moved for before, after in itertools.pairwise(readings)]
        say(f"a step publishes and saves {moved / 1e6:.0f} MB; the head's link carries {spread(shares)}% as much")
        for path in files:
            path.unlink()


if __name__ == "__main__":
    main()
