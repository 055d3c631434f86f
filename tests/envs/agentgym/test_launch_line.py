import json

import pytest

from rollmesh.config import load_config
from tests.config.compat.test_launch_lines import AGENTGYM, ARR
from tests.support.local import LocalMesh
from tests.support.models import make_model


@pytest.mark.slow
async def test_agentgym_rls_launch_line_trains_on_webarena(gym, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "AgentItemId").mkdir()
    rows = [{"item_id": f"webarena_{number}"} for number in (21, 340, 755)]
    (tmp_path / "AgentItemId/webarena_train.json").write_text(json.dumps(rows))
    server = gym("webarena")
    server.judge = lambda instance, action: float(instance % 2)
    smaller = [
        f"{ARR}.model.path={make_model(tmp_path / 'model', max_position_embeddings=32768)}",
        f"{ARR}.agentgym.env_addr={server.url}",
        f"{ARR}.rollout.max_tokens=2",
        "data.train_batch_size=2",
        "trainer.total_epochs=1",
        "trainer.n_gpus_per_node=0",
        "engine={name: transformers, cache_gib: 0.05}",
        "eval.every=0",
        # A random model would never name an action.
        "tasks.webarena={reply_prefix: '```stop [', reply_suffix: ']```', system_prompt: Browse.}",
    ]
    (row,) = await LocalMesh(load_config(overrides=[*AGENTGYM, *smaller])).train()
    assert (row["train/success_rate"], row["rollout/faults"]) == (0.5, 0) and row["train/grad_norm"] > 0
    played = [body["idx"] for body in server.sent("/reset")]
    assert len(played) == 8 and len(set(played)) == 2 and set(played) < {21, 340, 755}
    assert not server.open
