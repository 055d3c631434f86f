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


def question(box: int) -> dict:
    return {"role": "user", "content": f"What is in box {box}?"}


def worked(box: int, thing: str) -> list[dict]:
    call = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"box": box}}]}
    return [question(box), call, {"role": "tool", "content": thing}, {"role": "assistant", "content": thing}]


# A model this small never writes a call by chance. After two worked examples it does now and then, which is enough.
shown = [*worked(7, "hat"), *worked(52, "cup")]
rows = [{"prompt": [*shown, question(box)], "thing": look(box)} for box in range(100, 740)]

if __name__ == "__main__":
    settings = {"rollout": {"max_tokens": 40}, "tasks": {"dataset": {"max_turns": 2}}, "run": {"steps": 4}}
    rollmesh.train([settings, *sys.argv[1:]], dataset=rows, rewards=[found], tools=[look])
