"""Which weights, and which config, the arguments of `rollmesh eval` and `rollmesh serve` mean."""

import asyncio
import io
import shutil

import pytest

from rollmesh.config import load_config
from rollmesh.driver.checkpoint_choice import choose_checkpoint
from rollmesh.errors import InputError
from rollmesh.jobs.cli.eval import resolve_for
from rollmesh.store.folder import RunFolder
from rollmesh.utils.console import Console
from tests.jobs.test_cli import assert_refused
from tests.support.rig import Counter
from tests.support.terminal import rollmesh

SETTINGS = ["model={path: some/model, lora_rank: 4, lora_targets: [q_proj, v_proj]}", "tasks.mine.env=maze"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run that was trained on a served Policy, and has been moved since."""
    monkeypatch.chdir(tmp_path)
    config, folder = load_config([], [*SETTINGS, "engine.attach=gone", "run.dir=/old"]), RunFolder(tmp_path / "run")
    with folder.claimed("train", config):
        folder.write_config(config)
        for step in (1, 2):
            asyncio.run(folder.checkpoints.save(step, "some/model", Counter().state, config.model.adapter))
    return folder.path


def chosen(which, config, run=None):
    checkpoint = choose_checkpoint(config, run, which, Console(io.StringIO()))
    return checkpoint and checkpoint.step


def test_a_checkpoint_s_path_brings_its_run_s_config(run):
    config = resolve_for(which := "run/checkpoints/step-000001", [], ["eval.episodes=3"], False)
    assert (list(config.tasks), config.run.dir, config.eval.episodes) == (["mine"], str(run), 3)
    assert (chosen(which, config, run), config.engine.attach) == (1, None)
    assert [chosen(which, config, run) for which in ("last", "1", "base", "run")] == [2, 1, None, 2]


def test_a_checkpoint_outside_its_run_brings_its_model(run, tmp_path):
    shutil.copytree(run / "checkpoints/step-000001", tmp_path / "copy")
    config = resolve_for("copy", [], [], False)
    assert (config.model.adapter, chosen("copy", config)) == (load_config([], SETTINGS).model.adapter, 1)
    with pytest.raises(InputError, match="holds weights of some/model"):
        chosen("copy", resolve_for("copy", [], ["model.path=other/model"], False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--checkpoint=bset"], "is none of last, best, base, a step or a checkpoint's folder"),
        (["eval", "--checkpoint=best"], "holds no training run with a checkpoint"),
        (["eval", "--checkpoint=3", "--url=http://127.0.0.1"], "cannot go with a URL"),
        (["train", "engine.attach=nobody"], "no Policy named nobody is served on this host"),
        (["serve", "--name=../up"], "is no name for a Policy"),
    ],
)
@pytest.mark.extended
def test_bad_input_is_refused_before_anything_starts(tmp_path, arguments, message):
    assert_refused(rollmesh(tmp_path, *arguments, RAY_TMPDIR=str(tmp_path)), message)
    assert not list(tmp_path.iterdir())
