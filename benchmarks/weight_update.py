"""How long a replica keeps a request waiting for new weights, while a long reply is under way.

Run it from the checkout's root, as `python -m benchmarks.weight_update [ENGINE]`.
The control lets that reply end first, as a replica does under `engine.deterministic`.
"""

import asyncio
import sys
import time
from collections import defaultdict
from unittest import mock

from benchmarks.report import RUNS, spread
from benchmarks.workload import MODEL
from rollmesh.config import load_config
from rollmesh.engines import create_engine
from rollmesh.engines.runner import EngineRunner
from rollmesh.models.info import inspect_model
from rollmesh.models.weights import to_chunks
from rollmesh.types import Request
from tests.support.local import LocalWeights
from tests.support.models import load_model

PROMPT, REPLY = tuple(range(100, 164)), 256


async def main(name: str) -> None:
    config = load_config([], [f"model={{path: {MODEL}, stop_tokens: []}}", f"engine.name={name}"])
    model, weights = inspect_model(config.model), LocalWeights()
    weights.chunks = list(to_chunks(load_model(model.local_folder()).named_parameters()))
    runner = EngineRunner(lambda: create_engine(config.engine, model, gpu=False), weights)
    print(await runner.ready())

    async def ask(tokens: int) -> float:
        began = time.monotonic()
        await runner.sample(Request(PROMPT[:8] if tokens == 1 else PROMPT, tokens, 1.0, 0, weights.version))
        return time.monotonic() - began

    async def update(under_way: bool) -> float:
        long = asyncio.ensure_future(ask(REPLY if under_way else 1))
        await asyncio.sleep(1)
        weights.version += 1
        seconds = await ask(1)
        await long
        return seconds

    await update(under_way=False)
    seconds = defaultdict(list)
    for _ in range(RUNS):
        seconds["with no reply under way"].append(await update(under_way=False))
        seconds["with one"].append(await update(under_way=True))
        with mock.patch.object(runner, "_can_join", runner._holds):
            seconds["the control"].append(await update(under_way=True))
    runner.close()
    for case, own in seconds.items():
        print(f"to the first token of new weights, {case}: {spread(own)} s")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:] or ["vllm"]))
