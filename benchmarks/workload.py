"""The work that both trainers do in a step: 4 new prompts of about 250 tokens, 8 samples each, 32 tokens a sample."""

import asyncio
import random
import zlib

from rollmesh import Env, Observation, Outcome

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS = 4, 8, 32
_WORDS = "river stone house light green table north small water road tree night paper wind door bread".split()  # noqa: SIM905


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(_WORDS, k=count))


def prompt(seed: int) -> str:
    """Prompts share nothing but the chat template, and none comes twice, so no cache carries over between them."""
    return words(random.Random(seed), 220)


def reward(reply: str) -> float:
    """Differs within every group, so that no trainer can skip a backward pass."""
    return zlib.crc32(reply.encode()) / 2**32


class OneTurn(Env):
    async def reset(self, seed: int) -> Observation:
        return Observation(prompt(seed))

    async def step(self, reply: str) -> Outcome:
        return Outcome(Observation(""), reward(reply), done=True)


class Waits(Env):
    """Its step takes so many `seconds`, and pays at random."""

    async def reset(self, seed: int) -> Observation:
        return Observation("go")

    async def step(self, reply: str) -> Outcome:
        await asyncio.sleep(self.config["seconds"])
        return Outcome(Observation(""), random.random(), done=True)
