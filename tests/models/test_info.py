"""Finding a model, and reading what the mesh needs from it."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.models.info import inspect_model, locate_model
from rollmesh.utils.process_tuning import without_torch
from tests.support.models import CHATML


def inspect(folder, *overrides):
    return inspect_model(load_config(overrides=[f"model.path={folder}", *overrides]).model)


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def test_a_model_states_its_template_stop_tokens_and_context(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    model = inspect(copy, "model.chat_template_kwargs={think: false}")
    assert (model.template, model.stop_ids, model.context) == (CHATML, (1, 7, 9), 512)
    assert model.template_vars == {"eos_token": "<|im_end|>", "think": False}
    model = inspect(copy, "model.max_context=100", "model.stop_tokens=[<|im_start|>]")
    assert (model.stop_ids, model.context) == ((0,), 100)
    assert inspect(copy, "model.max_context=513").context == 512


@pytest.mark.slow
def test_a_command_reads_the_same_model_without_importing_torch(tiny):
    code = (
        "import pickle, sys; from rollmesh.config import load_config; from rollmesh.models.info import inspect_model;"
        "model = inspect_model(load_config(overrides=sys.argv[1:]).model);"
        "sys.stdout.buffer.write(pickle.dumps((model, 'torch' in sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, f"model.path={tiny}"])
    assert "torch" in sys.modules and pickle.loads(output) == (inspect(tiny), False)


@pytest.mark.parametrize("work", [partial(import_module, "torch"), partial(os._exit, 3)])
def test_what_fails_without_torch_is_left_to_the_caller(work):
    assert without_torch(work, meanwhile=list) is None


def test_a_stop_token_that_the_model_lacks_is_refused(tiny):
    with pytest.raises(InputError, match="'zq' is 2 tokens"):
        inspect(tiny, "model.stop_tokens=[zq]")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.safetensors", None, "holds no model"),
        ("chat_template.jinja", None, "has no chat template"),
        ("config.json", "{", "cannot read"),
        ("config.json", '{"model_type": "vit"}', "is a vit model, not a causal language model"),
        ("tokenizer.json", "", "cannot read"),
        ("generation_config.json", "{", "cannot read"),
    ],
)
def test_a_broken_model_folder_is_bad_input(copy, name, text, message):
    (copy / name).unlink()
    if text is not None:
        (copy / name).write_text(text)
    with pytest.raises(InputError, match=message):
        inspect(copy)


def test_a_node_without_the_folder_says_so(tiny, tmp_path):
    gone = str(tmp_path / "gone")
    with pytest.raises(InputError, match="this node has no folder"):
        replace(inspect(tiny), name=gone, folder=gone).local_folder()


def test_only_a_model_that_is_cached_whole_spares_the_download(tiny, tmp_path, monkeypatch):
    repository, revision = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = Path(shutil.copytree(tiny, repository / "snapshots" / revision))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("rollmesh.models.info._download", lambda name: tiny)
    assert locate_model("someone/tiny") == str(snapshot)
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "two.safetensors"}}))
    assert locate_model("someone/tiny") == tiny
