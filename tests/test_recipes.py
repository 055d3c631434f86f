"""Every shipped recipe resolves, and trains a tiny model of the same kind for a step."""

import asyncio
import json
import re

import pytest

from rollmesh.cluster.plan import Node, make_plan
from rollmesh.config import load_config, resolve_config
from rollmesh.config.load import RECIPES
from rollmesh.envs.terminal.samples import sample_folder
from tests.support.commands import ROOT
from tests.support.containers import Containers
from tests.support.local import LocalMesh
from tests.support.models import make_model
from tests.support.vision import make_vision_model
from tests.support.waa import UUID, replaying

NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml"))


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_resolves_and_fits_the_hardware_that_the_docs_give(name):
    resolved = resolve_config([name])
    assert not resolved.without_effect
    page = (ROOT / "docs/reference/configuration.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|.*\| (\d*)[^|]*\|$", page, re.MULTILINE)
    gpus = int((dict(rows) | {"defaults": ""})[name] or 0)
    plan = make_plan(resolved.config, [Node(cpus=4, gpus=gpus)], training=True)
    assert f"on {gpus} GPU" in plan.describe() if gpus else plan.placement == "cpu"


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A tiny model that takes every recipe's context."""
    return make_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=32768)


@pytest.fixture
def desktop():
    """The config of a recorded VM, on which the first episode succeeds and the others fail."""
    with (
        replaying("waa_server.json", unknown="no evaluate route") as vm,
        replaying("waa_evaluate_server.json", unknown="task id without suffix") as judge,
    ):
        judge.script("/evaluate", {"success": True, "score": 1.0, "reason": "Score: 1.00"}, "true zero")
        yield f"server_url: '{vm.url}', evaluate_url: '{judge.url}', task_id: {UUID}, action_wait: 0, setup_wait: 0"


@pytest.fixture
def toss():
    """The keys of a terminal task whose replies run a sample's solution, or do not, by the sampled text's checksum."""
    with Containers().started():
        sample = sample_folder(harbor=False) / "count-errors"
        solve = f"case $sum in [0-7]*)\n{(sample / 'solution.sh').read_text()}esac"
        reply = {"reply_prefix": "````sh\nsum=$(md5sum <<'END'\n", "reply_suffix": f"\nEND\n)\n{solve}\n````"}
        yield json.dumps(reply | {"config": {"path": str(sample)}, "max_turns": 1, "holdout": 0})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
@pytest.mark.extended
def test_a_recipe_trains_for_a_step(name, request, tmp_path):
    recipe = load_config([name])
    ((task, played),) = recipe.tasks.items()
    if played.env == "waa":
        kind = "qwen2_5_vl" if "Qwen" in recipe.model.path else "idefics3"
        small = "max_turns: 2, max_tokens: 4, system_prompt: Act., images: {max_side: 64}"
        overrides = [
            f"model.path={make_vision_model(tmp_path / 'model', kind)}",
            "model.max_context=null",
            f"tasks.{task}={{{small}, config: {{{request.getfixturevalue('desktop')}}}}}",
            "rollout.groups=1",
        ]
    elif played.env == "terminal":
        overrides = [
            f"model.path={request.getfixturevalue('roomy')}",
            f"tasks.{task}={request.getfixturevalue('toss')}",
            "rollout={groups: 1, n: 6, max_tokens: 4}",
        ]
    else:
        overrides = [
            f"model.path={request.getfixturevalue('roomy')}",
            "tasks.parity={env: tests.support.plugins:Parity, max_turns: 2}",
            f"rollout={{groups: {min(recipe.rollout.groups, 4)}, n: {min(recipe.rollout.n, 2)}, max_tokens: 4}}",
        ]
    if played.env == "incident":
        overrides.append("tasks.incident.max_turns=2")
    if not recipe.dry_run:
        overrides.append("engine={name: transformers, cache_gib: 0.05}")
    mesh = LocalMesh(load_config([name], [*overrides, f"run.dir={tmp_path}/run", "run.steps=1", "eval.every=0"]))
    (row,) = asyncio.run(mesh.train())
    assert (row["step"], row["rollout/faults"]) == (1, 0)
    if not recipe.dry_run:
        assert row["train/grad_norm"] > 0 and row["train/logprob_gap"] < 1e-4
        assert mesh.run.folder.checkpoints.latest(pytest.fail).step == 1
