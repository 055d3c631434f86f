"""One run on a game of each kind and a data set."""

import asyncio

from rollmesh.config import load_config
from tests.support.local import LocalMesh
from tests.support.models import make_model

AGENTS = """
boxes:
  agent_type: sokobanAgent
  agent_config: &brief {system_prompt: "", prompt: Go., use_custom_prompt: true, max_turns: 2}
rows:
  agent_type: tetrisAgent
  agent_config: *brief
sums:
  agent_type: gsm8kAgent
  agent_config: *brief
"""


def test_one_run_trains_on_three_tasks_and_validates_each(tmp_path):
    (tmp_path / "agents.yaml").write_text(AGENTS)
    overrides = [
        f"model.path={make_model(tmp_path / 'model', max_position_embeddings=1024)}",
        f"tasks={tmp_path}/agents.yaml",
        "data.eval=[{task: boxes, groups: 3}, {task: rows, groups: 1, n: 2}, {task: sums, groups: 1}]",
        "eval.temperature=1",
        "rollout={n: 2, groups: 1, max_tokens: 3}",
        "engine={name: transformers, cache_gib: 0.05}",
        f"run={{dir: {tmp_path}/run, steps: 1}}",
    ]
    mesh = LocalMesh(load_config([], overrides))
    rows = asyncio.run(mesh.train())
    last = {key: value for row in rows for key, value in row.items()}
    assert [last[f"eval/{task}/episodes"] for task in ("boxes", "rows", "sums")] == [3, 2, 1]
    assert {"eval/boxes/success_rate", "eval/rows/pass@2", "eval/sums/reward_mean"} <= set(last)
    assert (last["eval/boxes/num_actions"], last["eval/boxes/action_is_valid"]) == (0, 0)
    assert (last["rollout/episodes"], last["rollout/faults"]) == (6, 0)
    assert last["train/grad_norm"] > 0 and last["train/logprob_gap"] < 1e-4

    (samples,) = mesh.learner.batches
    openings = [(sample.group, sample.context) for sample in samples[::2]]
    assert [number for number, _ in dict.fromkeys(openings)] == [0, 1, 2]  # a group's episodes share their puzzle
