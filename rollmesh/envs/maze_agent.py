"""An example of your own agent. It reaches the model through the `openai` client alone; the maze is only its world."""

from collections.abc import Mapping
from typing import Any

from openai import AsyncOpenAI

from rollmesh.envs.maze import Maze

START = "I go"  # a model this small answers in the right form only if its reply is begun for it


async def play(base_url: str, seed: int, config: Mapping[str, Any]) -> tuple[float, bool]:
    maze, reward = Maze(config), 0.0
    seen = await maze.reset(seed)
    messages: list[Any] = [{"role": "system", "content": "Escape the maze."}]
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        for _ in range(maze.settings.length):
            messages.append({"role": "user", "content": seen.text})
            begun: Any = {"role": "assistant", "content": START}
            response = await client.chat.completions.create(model="policy", messages=[*messages, begun], max_tokens=1)
            reply = START + (response.choices[0].message.content or "")
            messages.append({"role": "assistant", "content": reply})
            outcome = await maze.step(reply)
            seen, reward = outcome.observation, reward + outcome.reward
    return reward, outcome.success


# With a size, the seed is a row, and some rows are held out for evaluation.
play.size = Maze.size  # type: ignore[attr-defined]
