"""What a config means for machines, rows and turns. No request is sent."""

import json

import pytest

from rollmesh.config import Task, dump_config, load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.envs.waa.settings import Settings
from rollmesh.envs.waa.tasks import catalogue
from rollmesh.errors import InputError
from rollmesh.harness.registry import machines_of, size_of, with_turn_limit
from tests.support.waa import UUID


def task(machines=(), **config):
    return Task(env="WAADesktop", config={"task_id": "a"} | config, machines=list(machines))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("127.0.0.1:5000", ["http://localhost:5000", "HTTP://LocalHost:5000/", "127.0.0.1:5000", "[::1]:5000"]),
        ("vm.test:80", ["vm.test", " http://VM.test.:80// ", "http://me:secret@vm.test"]),
    ],
)
def test_a_server_is_one_machine_however_it_is_spelled(name, spellings):
    tasks = [task(server_url=url) for url in (*spellings, spellings)]
    tasks += [task([{"name": "mine", "config": {"server_url": url}}]) for url in spellings]
    for one in tasks:
        assert [(machine.name, machine.settle) for machine in machines_of("t", one)] == [(name, 120)]


def test_a_list_is_a_pool():
    pool = task(server_url=["a:1", "b:1"], evaluate_url=["a:2", "b:2"], settle=3, restore=["undo"])
    found = [(one.name, one.config["evaluate_url"], one.settle, one.restore) for one in machines_of("t", pool)]
    assert found == [("a:1", "http://a:2", 3, ["undo"]), ("b:1", "http://b:2", 3, ["undo"])]


def test_desktops_on_one_host_do_not_share_the_default_evaluate_port():
    found = machines_of("t", task(server_url=["a:1", "a:2", "b:1"]))
    assert [one.config["evaluate_url"] for one in found] == ["http://a:1", "http://a:2", None]


def test_a_listed_machine_keeps_its_settle_and_hook():
    (machine,) = machines_of("t", task([{"name": "vm", "settle": 0, "restore": "own"}], restore="shared"))
    assert (machine.settle, machine.restore) == (0, "own")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (task(max_step=3), "unknown key max_step; did you mean max_steps"),
        (task([{"name": "a", "config": {"url": "b"}}]), "unknown key url"),
        (task(server_url="http://<WAA_IP>:5000"), "is not an address"),
        (task(server_url=["a", "b"], evaluate_url="c"), "one for each"),
        (task(["one", "two"]), "2 machines have the server_url 127.0.0.1:5000"),
        (task(task_id=None), "needs task_id or task_files"),
        (task(task_id="<TASK_UUID>"), "is not an id"),
        (task(task_id="a-{3..1}"), "runs upwards"),
        (task(task_files="nowhere"), "does not exist"),
    ],
)
def test_a_bad_config_is_refused(bad, message):
    with pytest.raises(InputError, match=message):
        size_of("t", bad)
        machines_of("t", bad)


def test_several_tasks_are_rows():
    assert [size_of("t", task(task_id=ids)) for ids in ("a", ["a", "a"], ["a", "b-{0..199}"])] == [None, None, 201]
    assert catalogue(Settings(task_id="a-{09..10}-b")) == ["a-09-b", "a-10-b"]


def test_local_files_are_found_and_checked(tmp_path):
    (tmp_path / "calc").mkdir()
    paths = [tmp_path / "calc" / f"{UUID}-WOS.json", tmp_path / "b.json"]
    for path, encoding in zip(paths, ("utf-16", "utf-8-sig"), strict=True):
        path.write_text(json.dumps({"instruction": "Go."}), encoding=encoding)
    assert catalogue(Settings(task_files=str(tmp_path))) == paths
    assert catalogue(Settings(task_files=str(tmp_path), task_id=[UUID, "c"])) == [paths[0], "c"]
    paths[1].write_text("{\n,")
    with pytest.raises(InputError, match=r"b\.json: line 2 is not JSON"):
        size_of("t", task(task_id=None, task_files=str(tmp_path)))


def test_max_steps_governs_unless_the_task_has_a_limit():
    config = load_config(
        [], ["tasks.t={env: waa, config: {task_id: a, max_steps: 30}}", "engine.name=scripted", "engine.replies=[a]"]
    )
    config = run_preflight(config, training=True).applied_to(config)
    assert config.tasks["t"].max_turns == 30
    assert "max_turns" not in dump_config(config)
    assert with_turn_limit("t", Task(env="waa", config={"task_id": "a"}, max_turns=10)).max_turns == 10


@pytest.mark.parametrize("recipe", ["waa_1gpu", "waa_4gpu"])
def test_a_recipe_lacks_only_the_task(recipe):
    config = load_config([recipe], ["tasks.waa.config.task_id=a"])
    assert (config.rollout.n, len(machines_of("waa", config.tasks["waa"]))) == (4, 1)
