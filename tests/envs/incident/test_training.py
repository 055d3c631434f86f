import math
from statistics import mean

import pytest

from rollmesh.config import load_config
from tests.support.local import LocalMesh
from tests.support.models import make_model


@pytest.mark.slow
async def test_ppo_with_lora_runs_twenty_updates_and_its_value_loss_falls(tmp_path):
    """A random model writes no JSON, so what the critic learns is the cost of the invalid replies still to come."""
    overrides = [
        f"model.path={make_model(tmp_path / 'model', max_position_embeddings=8192)}",
        "tasks.incident={max_turns: 2, system_prompt: Repair it.}",
        "rollout.max_tokens=4",
        "engine={name: transformers, cache_gib: 0.05}",
        "eval.every=0",
        f"run={{dir: {tmp_path}/run, steps: 20}}",
    ]
    config = load_config(["incident_ppo"], overrides)
    assert config.model.lora_rank and config.algorithm.name == "ppo"
    rows = await LocalMesh(config).train()
    assert [(row["step"], row["rollout/faults"]) for row in rows] == [(step, 0) for step in range(1, 21)]
    assert all(math.isfinite(row[f"train/{key}"]) for row in rows for key in ("loss", "value_loss", "grad_norm"))
    losses = [row["train/value_loss"] for row in rows]
    assert mean(losses[-5:]) < 0.7 * mean(losses[:5])
