"""The OpenAI Agents SDK, which talks to /v1/responses. In this folder:

rollmesh train 'tasks.exit={env: "with_agents_sdk:play", max_turns: 3, max_tokens: 128}'
"""

from typing import Literal

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled
from pydantic import BaseModel

set_tracing_disabled(True)  # with OPENAI_API_KEY set, the SDK would upload every episode to OpenAI


class Move(BaseModel):
    way: Literal["north", "south"]


async def play(base_url: str, seed: int, config: dict) -> float:
    way = ("north", "south")[seed % 2]

    @function_tool
    def look() -> str:
        """Look for the exit."""
        return f"The exit is to the {way}."

    agent = Agent(name="Walker", instructions="Look, and then say which way to go.", tools=[look], output_type=Move)
    provider = OpenAIProvider(base_url=base_url, api_key="unused")
    result = await Runner.run(agent, "Which way is the exit?", run_config=RunConfig(model_provider=provider))
    return float(result.final_output.way == way)
