"""Every release must resume and view the run folders in tests/fixtures. Change the code, and never those."""

import pytest
from starlette.testclient import TestClient

from rollmesh.config import load_config
from rollmesh.store.checkpoints import PARTS, Checkpoint
from rollmesh.store.files import FORMAT, read_lines
from rollmesh.viewer import pages
from rollmesh.viewer.app import make_app
from rollmesh.viewer.run_index import RunIndex
from rollmesh.web.server import Access
from tests.support.learning import tensors
from tests.support.local import LocalMesh
from tests.support.old_runs import KEPT, unpacked


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def run(request, tmp_path):
    return unpacked(KEPT / f"format-{request.param}", tmp_path / "old")


def state(run, step):
    checkpoint = Checkpoint.open(run / f"checkpoints/step-{step:06d}")
    return tensors(chunk for part in PARTS for chunk in checkpoint.chunks(part))


@pytest.mark.slow
async def test_it_resumes_with_its_history_its_schedule_its_weights_and_its_optimizer(run):
    rows, before = read_lines(run / "metrics.jsonl"), state(run, 2)
    mesh = LocalMesh(load_config([str(run / "config.yaml")], ["run.steps=3", "optim.lr=0"]))
    *history, new = await mesh.train()
    assert (history, new["step"]) == (rows, 3)
    assert new["train/logprob_gap"] < 1e-5

    played = {one["group"]: one["item"] for one in read_lines(run / "episodes/train-000002.jsonl")}
    assert played == dict(enumerate(spec.item for spec in mesh.run.schedule.training(2)))

    after = state(run, 3)
    assert all(after[name].equal(value) for name, value in before.items() if "/" not in name)
    assert after["model.norm.weight/step"] == 3
    assert (after["model.norm.weight/exp_avg_sq"] >= 0.998 * before["model.norm.weight/exp_avg_sq"]).all()


def test_it_is_viewed(run):
    client = TestClient(make_app(RunIndex.of([str(run)]), Access()), base_url="http://localhost")

    def get(route):
        response = client.get(f"/{route}", params={"run": "run", "side": "train", "step": 1})
        assert response.status_code == 200, response.text
        return response

    shown = {page.__name__: get(page.__name__).text for page in pages.OF_A_RUN}
    assert read_lines(run / "episodes/train-000001.jsonl")[0]["observation"] in shown["episode"]
    assert "the replica died" in shown["group"] and "optim.lr" in shown["config"]
    assert "train/reward_mean" in get("curves").json()[0]["curves"]
