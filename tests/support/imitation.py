"""Demonstrations, a task that a tiny model sometimes solves, and cross-entropy written out plainly."""

import json
import zlib

import torch

from rollmesh import Env, Observation, Outcome
from tests.support.models import reference_logits
from tests.support.vision import picture


class Lottery(Env):
    """Pays at the end of two turns, for one reply in five; and never on every third item."""

    @classmethod
    def size(cls, config):
        return 12

    async def reset(self, seed):
        self.item, self.turns = seed, 0
        return Observation(f"Ticket {seed}.", [picture(seed)] if self.config.get("pictures") else [])

    async def step(self, reply):
        self.turns += 1
        won = self.turns == 2 and self.item % 3 > 0 and zlib.crc32(reply.encode()) % 5 == 0
        return Outcome(Observation("Again."), float(won), self.turns == 2, won)


class Polite(Env):
    def reply_prefix(self):
        return "Well,"

    async def reset(self, seed):
        return Observation("Agreed?")

    async def step(self, reply):
        return Outcome(Observation(""), 1.0, done=True, success=True)


def chat(*texts, **columns):
    """The user and the assistant take turns."""
    roles = "user", "assistant"
    return {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)], **columns}


def write_demos(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def cross_entropy(model, samples):
    """The mean over their tokens, each sample's times its weight."""
    total = 0
    for sample in samples:
        logits = reference_logits(model, sample.context, sample.sampled, sample.images) / sample.temperature
        total += sample.imitation * torch.nn.functional.cross_entropy(
            logits, torch.tensor(sample.sampled), reduction="sum"
        )
    return total / sum(len(sample.sampled) for sample in samples)


def gradient_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}
