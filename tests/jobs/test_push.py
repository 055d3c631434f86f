"""`rollmesh export --push`: the hub's real client, and a hub on loopback."""

import asyncio

import pytest
from huggingface_hub import constants

from rollmesh.config import load_config
from rollmesh.errors import InputError, RunError
from tests.support.commands import run
from tests.support.exporting import export
from tests.support.hub import TOKEN, FakeHub
from tests.support.local import LocalMesh, tiny_run


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("push")
    asyncio.run(LocalMesh(load_config([], [*tiny_run(tiny, folder), "run.steps=1", "eval.every=0"])).train())
    return f"run.dir={folder}/run"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with FakeHub().started() as hub:
        for name, value in {**hub.variables(tmp_path / "hf"), "ROLLMESH_CACHE_DIR": str(tmp_path / "cache")}.items():
            monkeypatch.setenv(name, value)
        # This process has read those variables already.
        read = {"ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": True, "HF_TOKEN_PATH": str(tmp_path / "none")}
        for name, value in {**read, "HF_HUB_DISABLE_TELEMETRY": True}.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.mark.slow
def test_the_command_pushes_what_it_exports_to_a_private_repository(hub, trained, tmp_path):
    output = run("rollmesh", "export", trained, "--push=maze", f"--out={tmp_path}/out")
    files = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert hub.repos == {"ada/maze": {"private": True, "files": files}} and "model.safetensors" in files
    assert f"{hub.url}/ada/maze" in output and TOKEN not in output


def test_a_public_push_leaves_nothing_on_disk(hub, trained, tmp_path):
    export(trained, "--push=lab/maze", "--public")
    assert not hub.repos["lab/maze"]["private"] and "config.json" in hub.repos["lab/maze"]["files"]
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.slow
def test_a_model_is_replaced_only_on_request_and_whole(hub, trained):
    files = {"model.safetensors.index.json": b"{}", "chat_template.json": b"{}", "README.md": b"mine"}
    hub.repos["ada/maze"] = {"private": True, "files": files}
    with pytest.raises(InputError, match="--replace"):
        export(trained, "--push=ada/maze")
    export(trained, "--push=ada/maze", "--replace")
    assert "model.safetensors" in files and "model.safetensors.index.json" not in files and "README.md" in files
    assert "chat_template.jinja" in files and "chat_template.json" not in files


@pytest.mark.parametrize(
    ("repo", "token", "message"),
    [("open", TOKEN, "is public"), ("a/b/c", TOKEN, "Repo id"), ("new", "", "HF_TOKEN"), ("new", "hf_x", "Invalid")],
)
@pytest.mark.slow
def test_a_push_that_cannot_work_is_refused_before_the_export(
    hub, trained, tmp_path, monkeypatch, repo, token, message
):
    hub.repos["ada/open"] = {"private": False, "files": {}}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=message):
        export(trained, f"--push={repo}", f"--out={tmp_path}/out")
    assert hub.repos == {"ada/open": {"private": False, "files": {}}} and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.extended
async def test_an_adapter_goes_beside_the_merged_model_and_to_the_hub(hub, tiny, tmp_path):
    await LocalMesh(
        load_config([], [*tiny_run(tiny, tmp_path), "run.steps=1", "eval.every=0", "model.lora_rank=2"])
    ).train()
    for options in ([], ["--adapter"], ["--adapter", "--push=maze"]):
        export(f"run.dir={tmp_path}/run", *options)
    weights = sorted(
        str(path.relative_to(tmp_path / "run/export")) for path in tmp_path.glob("run/export/*/*.safetensors")
    )
    assert weights == ["step-000001-adapter/adapter_model.safetensors", "step-000001/model.safetensors"]
    assert "adapter_model.safetensors" in hub.repos["ada/maze"]["files"]


def test_a_failed_push_keeps_the_export(hub, trained, tmp_path):
    hub.read_only = True
    with pytest.raises(RunError, match=r"cannot push to ada/maze.*403"):
        export(trained, "--push=maze", f"--out={tmp_path}/out")
    assert (tmp_path / "out/model.safetensors").exists()
