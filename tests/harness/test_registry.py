"""Finding an environment, its size and its machines."""

import sys

import pytest

from rollmesh.config.schema import Machine, Task
from rollmesh.errors import InputError
from rollmesh.harness.registry import find_env, machines_of, size_of

PLUGIN = """
from rollmesh import Env

class Half(Env):
    async def reset(self, seed): ...

class Whole(Half):
    async def step(self, reply): ...
    size = classmethod(lambda cls, config: config["rows"])
    machines = classmethod(lambda cls, config: config["machines"])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "own_envs.py").write_text(PLUGIN)
    (tmp_path / "own_typo.py").write_text("def (")
    (tmp_path / "own_script.py").write_text("raise SystemExit('set TOKEN')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("own_envs", None)
    find_env.cache_clear()


def test_an_entry_point_names_an_environment(tmp_path):
    (package := tmp_path / "own-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: own\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[rollmesh.envs]\nwhole = own_envs:Whole\n")
    sys.path.append(str(tmp_path))
    assert find_env("whole").__name__ == "Whole"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mase", "unknown environment 'mase'; did you mean maze?"),
        ("own_missing:Whole", "No module named 'own_missing'"),
        ("own_envs:Hole", "has no attribute 'Hole'"),
        ("own_typo:Whole", "SyntaxError"),
        ("own_script:Whole", "SystemExit: set TOKEN"),
        ("own_envs:Half", "has no step method"),
        ("pathlib:Path", "not a subclass of rollmesh.Env"),
    ],
)
def test_a_bad_environment_is_bad_input(name, message):
    with pytest.raises(InputError, match=message):
        find_env(name)


@pytest.mark.parametrize(
    ("ask", "config", "message"),
    [
        (size_of, {}, "KeyError: 'rows'"),
        (size_of, {"rows": 0}, "nothing to play"),
        (size_of, {"rows": 2.5}, "cannot be interpreted as an integer"),
        (machines_of, {"machines": ["a", "a"]}, "two machines have the same name"),
        (machines_of, {"machines": [{"name": "a", "settle": -1}]}, "settle: "),
    ],
)
def test_a_bad_answer_names_the_task(ask, config, message):
    with pytest.raises(InputError, match=f"^task mine: .*{message}"):
        ask("mine", Task(env="own_envs:Whole", config=config))


def test_the_tasks_machines_take_precedence_and_are_filled_in():
    config = {"machines": ["own"], "port": 1}
    task = Task(env="own_envs:Whole", config=config, timeouts={"step": 7})
    assert machines_of("mine", task) == [Machine(name="own", settle=7, config=config)]
    task = Task(env="own_envs:Whole", config=config, machines=[{"name": "a", "settle": 0, "config": {"port": 2}}])
    assert machines_of("mine", task) == [Machine(name="a", settle=0, config={"machines": ["own"], "port": 2})]
