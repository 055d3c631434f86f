"""The work that both trainers do in a step, in three shapes."""

import asyncio
import random
import zlib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from rollmesh import Env, Observation, Outcome

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 8
_WORDS = "river stone house light green table north small water road tree night paper wind door bread".split()  # noqa: SIM905


@dataclass(frozen=True)
class Shape:
    """Every reply is `new_tokens` long. With several turns, each reply but the last counts as a call of `look`."""

    prompts: int
    prompt_words: int
    new_tokens: int
    turns: int = 1

    @property
    def sampled_tokens(self) -> int:
        return self.prompts * SAMPLES * self.turns * self.new_tokens

    def prompt(self, seed: int) -> str:
        """Prompts share nothing but the chat template, and none comes twice, so no cache carries over."""
        return words(random.Random(seed), self.prompt_words)


SHAPES = {
    "long-prompts": Shape(prompts=4, prompt_words=220, new_tokens=32),
    "long-replies": Shape(prompts=2, prompt_words=10, new_tokens=128),
    "tools": Shape(prompts=2, prompt_words=40, new_tokens=32, turns=4),
}


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(_WORDS, k=count))


def reward(reply: str) -> float:
    """Differs within every group, so that no trainer can skip a backward pass."""
    return zlib.crc32(reply.encode()) / 2**32


def look(query: str) -> str:
    """Look something up.

    Args:
        query: What to look for.
    """
    return words(random.Random(query), 16)


LOOK = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Look something up.",
        "parameters": {
            "type": "object",
            "properties": {"query": {"type": "string", "description": "What to look for."}},
            "required": ["query"],
        },
        "return": {"type": "string"},
    },
}
"""As TRL describes it to the model."""


def tool_template() -> Path:
    """Qwen2.5's, which has SmolLM2's special tokens. TRL refuses tools with SmolLM2's own."""
    return Path(metadata.distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja"))


class Played(Env):
    """An episode of its config's `shape`."""

    async def reset(self, seed: int) -> Observation:
        self._shape, self._turns = SHAPES[self.config["shape"]], 0
        return Observation(self._shape.prompt(seed))

    def tools(self) -> list[dict[str, Any]] | None:
        return [LOOK] if self._shape.turns > 1 else None

    async def step(self, reply: str) -> Outcome:
        self._turns += 1
        if self._turns < self._shape.turns:
            return Outcome(Observation(look(reply), role="tool"))
        return Outcome(Observation(""), reward(reply), done=True)


class Waits(Env):
    """Its step takes so many `seconds`, and pays at random."""

    async def reset(self, seed: int) -> Observation:
        return Observation("go")

    async def step(self, reply: str) -> Outcome:
        await asyncio.sleep(self.config["seconds"])
        return Outcome(Observation(""), random.random(), done=True)
