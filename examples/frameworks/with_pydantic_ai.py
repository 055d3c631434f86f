"""pydantic-ai, whose `output_type` is a forced call. In this folder:

rollmesh train 'tasks.exit={env: "with_pydantic_ai:play", max_turns: 3, max_tokens: 128}'
"""

from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


class Move(BaseModel):
    way: Literal["north", "south"]


async def play(base_url: str, seed: int, config: dict) -> float:
    way = ("north", "south")[seed % 2]
    model = OpenAIChatModel("policy", provider=OpenAIProvider(base_url=base_url, api_key="unused"))
    result = await Agent(model, output_type=Move).run(f"The exit is to the {way}. Which way do you go?")
    return float(result.output.way == way)
