"""Train on a data set with two rewards: `python examples/dataset.py [key=value ...]`.

The rows may as well be a path, such as "train.parquet", a name on the hub or a `datasets.Dataset`.
"""

import sys

import rollmesh

rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(10) for b in range(10)]


def exact(completion: str, answer: str) -> float:
    """`answer` is a column of the data."""
    return float(completion.strip().rstrip(".").split()[-1:] == [answer])


def brief(completion: str) -> float:
    return max(0.0, 1 - len(completion) / 100)


if __name__ == "__main__":
    settings = {"tasks": {"dataset": {"config": {"weights": [1, 0.1]}}}, "rollout": {"max_tokens": 24}}
    run = rollmesh.train([settings, *sys.argv[1:]], dataset=rows, rewards=[exact, brief])
    print(run.summary["eval"])
