"""A stronger model ranks each group's replies: `python examples/group_judge.py URL MODEL [key=value ...]`.

URL is that of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1. Its key is read from OPENAI_API_KEY.
"""

import sys

import rollmesh

SUBJECTS = ["rain", "a lost key", "the last train", "an old dog", "the sea", "a new job", "winter", "a quarrel"]
rows = [{"prompt": f"Write one {mood} line about {one}."} for one in SUBJECTS for mood in ("sad", "cheerful", "wry")]

if __name__ == "__main__":
    url, model, *overrides = sys.argv[1:]
    judge = {"url": url, "model": model, "rubric": "It is one line, in the mood that was asked for, and vivid."}
    settings = {"tasks": {"dataset": {"config": {"judge": judge}}}, "rollout": {"max_tokens": 32}}
    rollmesh.train([settings, *overrides], dataset=rows)
