import pytest

from tests.support.commands import run
from tests.support.kubernetes import CONTEXT, IMAGE, WRONG_IMAGE, kubernetes


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_cluster: on a real Kubernetes, it is an extended test")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """All nine faults take minutes on a real cluster."""
    for item in items:
        if item.get_closest_marker("whole_cluster") and item.get_closest_marker("slow"):
            item.add_marker("extended")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real Kubernetes with the services installed. `incident(...)` runs that command against it."""
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as found:
        found.config = {"context": CONTEXT, "kubeconfig": found.kubeconfig}
        where = [f"--{key}={value}" for key, value in found.config.items()]
        found.incident = lambda *words, status=0: run("rollmesh", "incident", *words, *where, status=status)
        found.incident("up", f"--image={IMAGE}", f"--wrong-image={WRONG_IMAGE}", "--wait=120")
        yield found


@pytest.fixture(params=["simulator", pytest.param("cluster", marks=pytest.mark.slow)])
def backend(request):
    """The config that chooses a backend."""
    return request.getfixturevalue("cluster").config if request.param == "cluster" else {}
