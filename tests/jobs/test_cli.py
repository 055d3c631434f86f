"""The real command, on input that it must refuse before Ray starts."""

import http.server
import os
import threading

import pytest
import yaml

from tests.support.rig import contents
from tests.support.terminal import ASCII_LOCALE, rollmesh

DRY = "engine={name: scripted, replies: [go]}"


def assert_refused(result, message):
    status, out, err = result
    assert (status, out) == (2, ""), err
    assert err.startswith("rollmesh: ") and message in err and err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "run.stpes=1"], "unknown key run.stpes; did you mean run.steps?"),
        (["train", "run.steps=ten"], "run.steps: should be a valid integer, not 'ten'"),
        (["train", "rollout.n=1"], "rollout.n is 1"),
        (["train", "tasks.a.env=mase"], "unknown environment 'mase'; did you mean maze?"),
        (["train", "model.path=./missing"], "model.path: ./missing is not a folder"),
        pytest.param(
            ["train", DRY, "model.max_context=50", f"tasks.maze.system_prompt={'long ' * 10}"],
            "tokens before any observation, and the context holds 50",
            marks=pytest.mark.slow,
        ),
        (["eval", "model.path=./\x1b[2J", "run.dir=out"], "./\ufffd[2J is not a folder"),
    ],
    ids=["key", "type", "group of one", "environment", "model", "prompt", "eval"],
)
def test_bad_input_gives_one_message_and_leaves_nothing(tmp_path, arguments, message):
    assert_refused(rollmesh(tmp_path, *arguments), message)
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_model_that_the_hub_does_not_have(tmp_path, tmp_path_factory):
    class EmptyHub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        variables["HF_HOME"] = str(tmp_path_factory.mktemp("hub"))
        result = rollmesh(tmp_path, "train", "model.path=nobody/nothing", **variables)
        hub.shutdown()
    assert_refused(result, "nobody/nothing is no folder, and the hub did not give it (RepositoryNotFoundError")
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert_refused(rollmesh(tmp_path, "train", DRY, "run.dir=."), "is not empty (it holds thesis.tex)")
    assert contents(tmp_path) == {"thesis.tex": b"mine"}


@pytest.mark.slow
def test_print_config_is_utf_8_in_any_locale_and_imports_neither_ray_nor_torch(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("tasks: {a: {env: x, system_prompt: 'café ${x}'}}\nrollout: {n: 3}".encode())
    arguments = "train", "rollout.n=5", "--config", "mine.yaml", "--print-config"
    status, out, err = rollmesh(tmp_path, *arguments, PYTHONPROFILEIMPORTTIME="1", **ASCII_LOCALE)
    config = yaml.safe_load(out)
    assert (status, config["rollout"]["n"], config["tasks"]["a"]["system_prompt"]) == (0, 5, "café ${x}")
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert imported & {"omegaconf", "ray", "torch", "transformers"} == {"omegaconf"}
    assert os.listdir(tmp_path) == ["mine.yaml"]
