"""`rollmesh sweep`, up to where Ray would start."""

import os

import pytest
import yaml

from tests.support.rig import contents
from tests.support.terminal import rollmesh

DRY = "engine={name: scripted, replies: [go]}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", "optim.lrr=1,2"], "did you mean optim.lr?"),
        (["--grid", "rollout.n=4,1"], "at least 2 (in the trial with rollout.n=1)"),
        ([DRY, "--grid", "tasks.maze.env=maze,mase"], "(in the trial with tasks.maze.env=mase)"),
        (["run.init_from=nowhere"], "neither a checkpoint nor a run folder"),
        (["--metric", "eval/mase/success_rate"], "did you mean maze?"),
        (["run.dir=s3://bucket/sweep"], "needs a folder"),
        (["run.dir=."], "is not empty (it holds thesis.tex)"),
    ],
    ids=["key", "combination", "environment", "weights", "metric", "bucket", "folder"],
)
@pytest.mark.slow
@pytest.mark.extended
def test_bad_input_in_any_trial_gives_one_message_and_leaves_nothing(tmp_path, arguments, message):
    (tmp_path / "thesis.tex").write_text("mine")
    status, out, err = rollmesh(tmp_path, "sweep", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert contents(tmp_path) == {"thesis.tex": b"mine"} and os.listdir(tmp_path) == ["thesis.tex"]


@pytest.mark.slow
def test_print_config_lists_the_trials_and_imports_neither_ray_nor_torch(tmp_path):
    arguments = "sweep", "model.lora_alpha=3", "--random", "model.lora_rank=int:1:500", "--samples=3", "--print-config"
    status, out, err = rollmesh(tmp_path, *arguments, PYTHONPROFILEIMPORTTIME="1")
    assert (status, yaml.safe_load(out)["model"]["lora_alpha"], out.count("# trial: model.lora_rank=")) == (0, 3, 3)
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert imported & {"omegaconf", "ray", "torch", "transformers"} == {"omegaconf"}
