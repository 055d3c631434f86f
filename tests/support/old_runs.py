"""Run folders as earlier releases wrote them. `python -m tests.support.old_runs` adds one in the present format."""

import asyncio
import itertools
import shutil
import tempfile
from pathlib import Path

from rollmesh.config import load_config
from rollmesh.errors import Fault
from rollmesh.store.files import FORMAT, LOCK
from tests.support.local import LocalMesh, tiny_run
from tests.support.models import make_model

KEPT = Path(__file__).parents[1] / "fixtures"
_PLACE = "/FIXTURE"  # a run folder names itself and its model by absolute paths


def unpacked(fixture, folder):
    """A copy in `folder`, whose run is returned."""
    _copy(fixture, folder, _PLACE, str(folder))
    return folder / "run"


def _copy(source, target, old, new):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(LOCK, "logs"))
    for path in itertools.chain(target.rglob("*.json"), target.rglob("*.yaml")):
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


def _write(target):
    """Two steps and their evaluations, with one faulty attempt."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
        model = make_model(f"{folder}/model", **sizes)
        mesh = LocalMesh(load_config([], [*tiny_run(model, folder), "run.steps=2", "eval.episodes=2"]))
        sample, calls = mesh.sampler.sample, itertools.count()

        async def flaky(request, affinity):
            if next(calls) == 6:
                raise Fault("the replica died")
            return await sample(request)

        mesh.sampler.sample = flaky
        asyncio.run(mesh.train())
        _copy(folder, target, folder, _PLACE)


if __name__ == "__main__":
    _write(KEPT / f"format-{FORMAT}")
