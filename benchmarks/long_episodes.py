"""Counts what long episodes cost: the tokens that an update computes, and the memory and bytes that a batch takes.

Run it from the checkout's root, as `python -m benchmarks.long_episodes`. Nothing is timed, so one run tells it all.
"""

import asyncio
import pickle
import random
import tracemalloc
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.shapes import group
from benchmarks.workload import MODEL, words
from rollmesh import Env, Observation, Outcome
from rollmesh.algorithms import to_samples
from rollmesh.config import load_config
from rollmesh.harness.local_sessions import LocalSessions
from rollmesh.learner.microbatches import DEFAULT_BUDGET, plan_passes
from rollmesh.models.info import inspect_model
from rollmesh.models.rows import Rows
from rollmesh.rollout.collect import Collection
from rollmesh.rollout.render import Renderer
from rollmesh.serve.continuations import Conversations, Shortening
from rollmesh.types import Completion, GroupSpec

CPU = torch.device("cpu")
SHAPES = {
    "20 turns with rewritten history": (
        DEFAULT_BUDGET["cuda"],
        {"prompt": 1000, "reply": 900, "turns": 20, "observed": 900, "rewritten": 100},
    ),
    "250, then 3 turns of 16 + 40": (DEFAULT_BUDGET["cpu"], {"prompt": 250, "reply": 16, "turns": 3}),
}


class Long(Env):
    """Each observation has 60 words, and is new."""

    async def reset(self, seed: int) -> Observation:
        return Observation(words(random.Random(), 60))

    async def step(self, reply: str) -> Outcome:
        return Outcome(await self.reset(0))


class Wire:
    """The way from the Collector to a replica that always gives the same reply."""

    def __init__(self, reply: tuple[int, ...]) -> None:
        self.bytes, self._reply = 0, reply
        self._client, self._replica = Shortening(self._send), Conversations()

    async def sample(self, request: Any, affinity: int = 0) -> Completion:
        return await self._client.sample(request)

    async def _send(self, call: Any) -> Completion:
        self.bytes += len(data := pickle.dumps(call))
        self._replica.whole(pickle.loads(data))
        return Completion(self._reply, (0.0,) * len(self._reply))


def tokens_computed() -> Iterator[str]:
    for name, (budget, shape) in SHAPES.items():
        draw = random.Random(0)
        samples = [sample for _ in range(2) for sample in group(draw, **shape)]
        ideal = Rows.of(sample.inputs for sample in samples).nodes
        with_trunks, without = (
            sum(len(one.tree) for one in plan_passes(samples, budget, True, 0, 1, CPU, trunks)) / ideal
            for trunks in (True, False)
        )
        yield f"{name}: {with_trunks:.2f}x the ideal tree's {ideal:,} tokens; without trunks, {without:.2f}x"


def costs(turns: int) -> dict[str, int]:
    """Of a group of 4, in bytes."""
    task = f"tasks.long={{env: benchmarks.long_episodes:Long, max_turns: {turns}}}"
    config = load_config([], [task, f"model.path={MODEL}"])
    renderer = Renderer(model := inspect_model(config.model))
    wire = Wire(renderer.encode("go north") + model.stop_ids[:1])
    collection = Collection(config.tasks, LocalSessions(config.tasks, {"long": []}), wire, renderer, 0)
    tracemalloc.start()
    groups = asyncio.run(collection.collect([GroupSpec("long", 0, 0, 4, 8, 1.0)], 0))
    assert {len(episode.calls) for episode in groups[0].episodes} == {turns}
    playing = tracemalloc.get_traced_memory()[1]
    tracemalloc.clear_traces()
    batch = pickle.dumps(to_samples(groups, [True], 0))
    plan_passes(pickle.loads(batch), DEFAULT_BUDGET["cuda"], True, 0, 1, CPU, trunks=True)
    learning = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "sent to the Policy": wire.bytes,
        "sent to each worker": len(batch),
        "peak memory of playing": playing,
        "peak memory of making samples and packing them": learning,
    }


def main() -> None:
    print(*tokens_computed(), sep="\n", flush=True)
    _, short, long = costs(2), costs(10), costs(100)  # the first fills caches
    for name in short:
        print(f"{name}: {short[name]:,} bytes at 10 turns, {long[name]:,} at 100 ({long[name] / short[name]:.1f}x)")


if __name__ == "__main__":
    main()
