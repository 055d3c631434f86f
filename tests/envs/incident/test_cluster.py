"""What only a real cluster has: the commands, RBAC, and namespaces that are not ours."""

import socket

import pytest

from rollmesh.config import Task
from rollmesh.envs.incident.cluster import Cluster
from rollmesh.envs.incident.env import Incident
from rollmesh.envs.incident.kube_api import path_of
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.registry import machines_of, with_turn_limit
from tests.support.commands import run
from tests.support.incidents import shift
from tests.support.kubernetes import CONTEXT, IMAGE, WRONG_IMAGE, write_kubeconfig


@pytest.fixture
def away(tmp_path):
    """The config of a cluster whose port refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {"context": CONTEXT, "kubeconfig": write_kubeconfig(tmp_path / "config", closed.getsockname()[1])}


def test_two_contexts_for_one_cluster_are_one_machine(away):
    (machine,) = machines_of("t", Task(env="incident", config=away | {"context": [CONTEXT, "alias"]}))
    assert machine.name.startswith("kubernetes/127.0.0.1:") and isinstance(machine.config["context"], str)
    (listed,) = machines_of("t", Task(env="incident", config=away, machines=["mine"]))
    assert listed.name == machine.name
    assert machines_of("t", Task(env="incident")) == []


def test_machines_may_name_the_contexts_of_the_tasks_kubeconfig(away):
    machines = [{"name": "mine", "config": {"context": CONTEXT}}]
    task = with_turn_limit("t", Task(env="incident", config={"kubeconfig": away["kubeconfig"]}, machines=machines))
    assert task.max_turns == 20 and len(machines_of("t", task)) == 1


def test_a_missing_cluster_or_context_is_refused_with_what_to_do(away, tmp_path):
    (tmp_path / "broken").write_text("{")
    for change, message in [
        ({"kubeconfig": f"{tmp_path}/none"}, "no kubeconfig at .* Install kind"),
        ({"kubeconfig": f"{tmp_path}/broken"}, "cannot read context"),
        ({"context": "privat"}, "no context 'privat'; did you mean private"),
        ({"context": None}, "the current context is never used"),
    ]:
        with pytest.raises(InputError, match=message):
            machines_of("t", Task(env="incident", config=away | change))


async def test_a_cluster_that_is_away_is_a_fault(away):
    with pytest.raises(EnvFault, match=r"does not answer.*Install kind"):
        async with shift(**away):
            pass
    ((_, problem, _),) = await Incident.checks(away)
    assert "does not answer" in problem


@pytest.mark.slow
def test_a_command_without_a_cluster_says_what_to_install(tmp_path):
    said = run("rollmesh", "incident", "up", "--context=kind-kind", KUBECONFIG=f"{tmp_path}/none", status=2)
    assert "Install kind" in said and "Traceback" not in said


@pytest.mark.slow
@pytest.mark.extended
async def test_the_responder_has_no_rights_beyond_the_services(cluster):
    assert [problem for _, problem, _ in await Incident.checks(cluster.config)] == [None]
    async with Cluster.connected(CONTEXT, cluster.kubeconfig, 60) as admin:
        api = (await admin.responder()).api
        for method, path in [
            ("GET", path_of("nodes")),
            ("GET", path_of("pods")),
            ("GET", path_of("secrets", "ic-auth")),
            ("POST", path_of("pods", "ic-auth")),
            ("PATCH", path_of("configmaps", "ic-auth", "app")),
            ("PATCH", path_of("deployments", "default", "other")),
            ("DELETE", path_of("deployments", "ic-auth", "auth-service")),
            ("DELETE", path_of("namespaces", name="ic-auth")),
        ]:
            assert (await api.send(method, path, {}))[0] == 403, (method, path)
        assert (await api.send("GET", path_of("pods", "ic-auth")))[0] == 200


@pytest.mark.slow
@pytest.mark.whole_cluster
def test_the_commands(cluster):
    incident, kubectl = cluster.incident, cluster.kubectl
    assert "all five services are healthy" in incident("reset")
    assert "OOMKilled" in incident("inject", "oom_kill")
    assert "exitCode: 137" in kubectl("get", "pods", "-n", "ic-payments", "-o", "yaml")  # a restart may say Error
    assert "2 of 5 services are failing" in incident("health", status=1)
    assert "failing already" in incident("inject", "crashloop", status=2)
    incident("reset")
    assert incident("health").count("healthy") == 5
    assert "Success, reward 1" in incident("dry-run", "crashloop:auth-service")
    assert "removed ic-payments, ic-frontend, ic-auth" in incident("down")
    assert "rollmesh incident up" in incident("reset", status=2)

    kubectl("create", "namespace", "ic-auth")
    assert "did not create" in incident("up", status=2)
    assert "nothing of rollmesh's" in incident("down")
    assert [name for name in kubectl("get", "namespaces", "-o", "name").split() if "/ic-" in name] == [
        "namespace/ic-auth"
    ]
    kubectl("delete", "namespace", "ic-auth")
    incident("up", f"--image={IMAGE}", f"--wrong-image={WRONG_IMAGE}")
