"""Where a run folder lands."""

import pytest

from rollmesh.config import load_config
from rollmesh.store.paths import run_dir, stored_config, with_absolute_paths
from tests.support.rig import Rig, configure

RAY_COPY = "ray/session_1/runtime_resources/working_dir_files/_ray_pkg_0a1b"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(name):
        (tmp_path / name).mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("HOME", str(tmp_path / "home"))

    return enter


@pytest.mark.parametrize(
    ("current", "given", "expected"),
    [
        ("project", "runs/a", "project/runs/a"),
        ("project", "null", "project/runs/walk-seed0-dry"),
        ("project", "~/a", "home/a"),
        ("project", "~nobody-here/a", "project/~nobody-here/a"),
        (RAY_COPY, "runs/a", "home/rollmesh/runs/a"),
        (f"{RAY_COPY}/jobs", "null", "home/rollmesh/runs/walk-seed0-dry"),
        (RAY_COPY, "{root}/shared/a", "shared/a"),
    ],
)
def test_a_run_folder_never_lands_in_rays_copy(tmp_path, enter, current, given, expected):
    enter(current)
    assert run_dir(configure(f"run.dir={given.format(root=tmp_path)}")) == tmp_path / expected


def test_a_task_name_cannot_steer_the_default_folder(tmp_path, enter):
    enter("project")
    config = load_config(overrides=["tasks={'../../x y': {env: maze}}"])
    assert run_dir(config) == tmp_path / "project/runs/.._.._x_y-seed0"


@pytest.mark.parametrize(("current", "stored"), [("project", "{root}/project/model"), (RAY_COPY, "model")])
def test_a_stored_model_path_outlives_the_current_folder(tmp_path, enter, current, stored):
    enter(current)
    (tmp_path / current / "model").mkdir()
    assert with_absolute_paths(configure("model.path=model"), tmp_path).model.path == stored.format(root=tmp_path)


async def test_a_named_run_supplies_the_tasks_that_other_arguments_refer_to(tmp_path):
    arguments = [f"run.dir={tmp_path}", "data.eval=[walk]"]
    assert stored_config([], arguments) is None
    await Rig(configure(arguments[0])).train()
    assert stored_config([], arguments) == tmp_path / "config.yaml"
