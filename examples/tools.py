"""A model learns to call a tool: `python examples/tools.py [key=value ...]`.

Nothing but the tool knows what is in a box, so the only way to a reward is to call it and to pass its result on.
"""

import random
import sys

import rollmesh

THINGS = ["lamp", "rope", "book", "coin", "drum", "fork", "kite", "mask", "ring", "sock", "vase", "bell"]


def look(box: int) -> str:
    """Look into a box."""
    return random.Random(box).choice(THINGS)


def found(completion: str, thing: str) -> float:
    """1 if the last reply names the right thing, and no other."""
    return float([one for one in THINGS if one in completion] == [thing])


WORKED_EXAMPLE = [
    {"role": "user", "content": "What is in box 7?"},
    {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"box": 7}}]},
    {"role": "tool", "content": "hat"},
    {"role": "assistant", "content": "hat"},
]
rows = [
    {"prompt": [*WORKED_EXAMPLE, {"role": "user", "content": f"What is in box {box}?"}], "thing": look(box)}
    for box in range(100, 420)
]

if __name__ == "__main__":
    settings = {"rollout": {"max_tokens": 40}, "tasks": {"dataset": {"max_turns": 2}}, "run": {"steps": 6}}
    rollmesh.train([settings, *sys.argv[1:]], dataset=rows, rewards=[found], tools=[look])
