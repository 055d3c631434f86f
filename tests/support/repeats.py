"""Telling whether one run repeats another bit for bit, and an environment whose timing never repeats."""

import asyncio
import hashlib
import os
import random
import re

from rollmesh.store.checkpoints import PARTS, Checkpoint, Checkpoints
from rollmesh.store.files import read_lines
from tests.support.plugins import Parity


class Dawdling(Parity):
    """Answers after an unseeded delay, so that other requests meet in the engine in every run.

    Each episode adds a byte to the file in TALLY, if that is set.
    """

    async def reset(self, seed):
        with open(os.environ.get("TALLY", os.devnull), "a") as tally:
            tally.write(".")
        return await super().reset(seed)

    async def step(self, reply):
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.02))
        return await super().step(reply)


def content(folder):
    """What the run folder holds, less all timing: for each file or checkpoint, its tasks, samples or tensors."""
    found = {}
    for path in [*folder.glob("episodes/train-*.jsonl"), *folder.glob("episodes/eval-*.jsonl")]:
        episodes = read_lines(path)
        found["tasks", path.stem] = [(one["task"], one["item"], one["group"]) for one in episodes]
        found["samples", path.stem] = [(one["calls"], one["reward"]) for one in episodes]
    checkpoints = Checkpoints(folder / "checkpoints")
    for path in map(checkpoints.path, checkpoints.steps()):
        found["tensors", path.name] = _digests(Checkpoint.open(path))
    return found


def saving(folder):
    return any(folder.glob("checkpoints/.saving-*"))


def last_checkpoint(folder):
    return max((path.name for path in folder.glob("checkpoints/step-*")), default=None)


def not_resumed(output, saved):
    """A complaint, unless the run began at this checkpoint. Starting afresh would give the same results."""
    origin = found[1] if (found := re.search(r"resuming from \S*(step-\d+)", output)) else None
    return [f"the run resumed from {origin}, and not from {saved}"] if origin != saved else []


def differences(found, expected):
    """Where `found`, which may be unfinished, departs from `expected`. Both are a `content`."""
    return [f"the {kind} of {name} differ" for (kind, name), own in found.items() if own != expected.get((kind, name))]


def _digests(checkpoint):
    return {
        (part, name): hashlib.sha256(array.tobytes()).hexdigest()
        for part in PARTS
        for chunk in checkpoint.chunks(part)
        for name, array in chunk.items()
    }
