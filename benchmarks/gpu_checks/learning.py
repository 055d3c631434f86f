"""A whole run in local mode, in which a random model learns to answer with a digit."""

import tempfile

import rollmesh
from benchmarks.gpu_checks.rows import Row
from rollmesh import Env, Observation, Outcome

WHAT = "A run in local mode: the share of replies that are a digit"


class Digit(Env):
    async def reset(self, seed: int) -> Observation:
        return Observation(f"Room {seed % 100}")

    async def step(self, reply: str) -> Outcome:
        return Outcome(Observation(""), float(reply.strip().isdigit()), done=True)


def learning_row(folder: str, lr: float) -> Row:
    """The run itself stops if sampler and learner disagree."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "model": {"path": folder, "dtype": "bfloat16", "max_context": 512},
            "tasks": {"digit": {"env": f"{__name__}:Digit", "max_turns": 1, "max_tokens": 1}},
            "rollout": {"n": 64, "groups": 2},
            "optim": {"lr": lr},
            "cluster": {"local": True},
            "eval": {"every": 0},
            "run": {"dir": f"{scratch}/run", "steps": 12, "viewer": False, "loggers": []},
        }
        rows = rollmesh.train(settings).metrics
    first, last = (row["train/reward_mean"] for row in (rows[0], rows[-1]))
    gap = max(row["train/logprob_gap"] for row in rows)
    return Row(
        WHAT, f"{first:.0%} to {last:.0%} in {len(rows)} steps, with a gap of {gap:.1e}", first < 0.2 and last > 0.8
    )
