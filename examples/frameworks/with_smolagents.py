"""smolagents' ToolCallingAgent, which forces a call in every step. In this folder:

rollmesh train 'tasks.exit={env: "with_smolagents:play", max_turns: 3, max_tokens: 128}'
"""

from smolagents import OpenAIModel, ToolCallingAgent, tool


def play(base_url: str, seed: int, config: dict) -> float:
    way = ("north", "south")[seed % 2]

    @tool
    def look() -> str:
        """Look for the exit."""
        return f"The exit is to the {way}."

    model = OpenAIModel("policy", api_base=base_url, api_key="unused")
    answer = ToolCallingAgent([look], model, max_steps=2).run("Which way is the exit, north or south?")
    return float(way in str(answer).lower())
