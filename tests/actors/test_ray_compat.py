"""Each test fails when Ray changes a part that it does not promise to keep. None starts a cluster.

Ray's own code runs wherever it can, and only the cluster behind it is made up.
"""

import importlib
import inspect
import io
import logging
import os
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest
import ray
import requests
from ray._private import services, state, utils, worker
from ray._private.node import Node
from ray.core.generated import autoscaler_pb2, gcs_pb2
from ray.experimental import internal_kv

from rollmesh.actors import machine_lock, ray_compat
from rollmesh.actors.policy_lock import PolicyLock

ROOT = Path(__file__).parents[2]
CALLS = {
    "ActorDiedError": ([], {}),
    "ActorUnavailableError": (["message", None], {}),
    "available_resources": ([], {}),
    "available_resources_per_node": ([], {}),
    "nodes": ([], {}),
    "Counter": (["name", "description"], {"tag_keys": ()}),
    "Gauge": (["name", "description"], {"tag_keys": ()}),
    "Histogram": (["name", "description"], {"tag_keys": (), "boundaries": [1]}),
    "get_deployment_handle": (["deployment", "app"], {}),
    "get_replica_context": ([], {}),
    "Backend": ([], {}),
    "BackendConfig": ([], {}),
    "DataParallelTrainer": ([print], {"backend_config": None, "scaling_config": None, "run_config": None}),
    "Searcher": ([], {}),
}


def source_of(module):
    return Path(ray.__file__).parent.joinpath(module).read_text()


@pytest.fixture
def tables(monkeypatch):
    """What Ray reads the cluster's tables from."""
    monkeypatch.setattr(state.state, "_global_state_accessor", accessor := Mock())
    return accessor


def test_importing_it_imports_no_ray():
    code = "import sys, rollmesh.actors.ray_compat, rollmesh.cluster.connect; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"False"


@pytest.mark.parametrize("name", ray_compat.DEVELOPER_API)
def test_a_name_of_the_developer_api_takes_the_arguments_that_it_is_given(name):
    arguments, keywords = CALLS[name]
    bound = inspect.signature(getattr(ray_compat, name)).bind(*arguments, **keywords)
    assert keywords.keys() <= bound.arguments.keys()  # and not swallowed by **kwargs


def test_an_unknown_name_is_no_attribute():
    assert not hasattr(ray_compat, "absent")


def test_the_members_that_are_overridden_or_read_are_still_there():
    from ray.serve.context import ReplicaContext

    assert ray_compat.Backend.share_cuda_visible_devices is False
    assert ray_compat.BackendConfig().backend_cls is ray_compat.Backend
    assert "self._backend.share_cuda_visible_devices" in source_of("train/v2/_internal/callbacks/accelerators.py")
    assert list(inspect.signature(ray_compat.Searcher.suggest).parameters) == ["self", "trial_id"]
    completing = inspect.signature(ray_compat.Searcher.on_trial_complete)
    assert list(completing.parameters) == ["self", "trial_id", "result", "error"]
    assert ray_compat.Searcher.FINISHED and ReplicaContext.app_name
    for method in (ray_compat.Gauge.set, ray_compat.Counter.inc, ray_compat.Histogram.observe):
        assert list(inspect.signature(method).parameters) == ["self", "value", "tags"]
    assert not issubclass(ray.exceptions.ActorUnavailableError, ray_compat.ActorDiedError)


@pytest.mark.parametrize("name", ray_compat.VERBOSE_LOGGERS)
def test_a_verbose_logger_still_has_its_name(name):
    importlib.import_module(name)
    assert name in logging.root.manager.loggerDict


@pytest.mark.parametrize(
    ("variable", "module"),
    [
        ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "_private/ray_constants.py"),
        ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "_private/ray_constants.py"),
        ("RAY_USAGE_STATS_ENABLED", "_common/usage/usage_constants.py"),
        ("RAY_CHDIR_TO_TRIAL_DIR", "train/constants.py"),
        ("RAY_TRAIN_ENABLE_STATE_TRACKING", "train/constants.py"),
        ("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "train/v2/_internal/constants.py"),
        ("RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD", "serve/_private/constants.py"),
        ("RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP", "serve/_private/constants.py"),
        ("TUNE_DISABLE_SIGINT_HANDLER", "tune/tune.py"),
        ("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "tune/utils/callback.py"),
    ],
)
def test_ray_still_reads_a_variable_that_is_set_for_it(variable, module):
    assert f'"{variable}"' in source_of(module)


def test_ray_looks_up_the_two_replaced_functions_as_it_starts():
    assert "entrypoint=ray._private.utils.get_entrypoint_name()" in inspect.getsource(ray.init)
    assert 'kwargs.pop("_node_ip_address"' in inspect.getsource(ray.init)
    assert "ray._private.services.start_api_server(" in inspect.getsource(Node.start_api_server)
    assert "start_ray_process(" in inspect.getsource(services.start_api_server)
    assert "os.environ.copy()" in inspect.getsource(services.start_ray_process)


def test_the_dashboard_asks_the_clouds_only_in_ways_that_http_proxy_governs():
    from ray._common.usage import usage_lib

    source = inspect.getsource(usage_lib.get_cloud_from_metadata_requests)
    assert re.findall(r"requests\.\w+\(.*", source) == ["requests.get(url, headers=headers, timeout=1)"]
    assert set(re.findall(r'"(\w+)://', source)) == {"http"}


def test_only_the_dashboard_starts_without_a_way_out_and_all_is_put_back(monkeypatch):
    def start_api_server():
        with pytest.raises(ValueError, match="unsupported scheme none"):
            requests.get(f"http://127.0.0.2:{elsewhere.getsockname()[1]}", timeout=1)

    def init(address, **options):
        services.start_api_server()
        assert dict(os.environ) == variables  # which the workers get
        assert (address, options["_node_ip_address"], options["dashboard_host"]) == ("local", *["127.0.0.1"] * 2)
        assert utils.get_entrypoint_name() == "a title"
        return SimpleNamespace(dashboard_url="")

    assert "dashboard_url" in worker.RayContext.__annotations__
    monkeypatch.setattr(services, "start_api_server", start_api_server)
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("http_proxy", raising=False)
    variables, get_entrypoint_name = dict(os.environ), utils.get_entrypoint_name
    with socket.create_server(("127.0.0.2", 0)) as elsewhere:
        assert ray_compat.start_cluster("a title", dashboard=True) is None
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()
    assert (services.start_api_server, utils.get_entrypoint_name) == (start_api_server, get_entrypoint_name)


@pytest.mark.parametrize(
    ("drop", "name"),
    [(ray_compat.without_datasets, "DatasetsCallback"), (ray_compat.without_cleaner, "PlacementGroupCleanerCallback")],
)
def test_train_is_left_all_its_callbacks_but_the_one_that_is_dropped(tmp_path, drop, name):
    from ray.train import RunConfig

    trainer = ray_compat.DataParallelTrainer(lambda: None, run_config=RunConfig(storage_path=str(tmp_path)))
    before = {type(one).__name__ for one in trainer._create_default_callbacks()}
    drop(trainer)
    assert before - {type(one).__name__ for one in trainer._create_default_callbacks()} == {name}


def test_the_api_server_is_looked_for_where_rays_state_api_looks(monkeypatch):
    source = source_of("dashboard/utils.py")
    assert re.search(r"DASHBOARD_ADDRESS,\s+namespace=ray_constants.KV_NAMESPACE_DASHBOARD", source)
    stored = {}
    monkeypatch.setattr(internal_kv, "_internal_kv_get", lambda key, namespace: stored.get((key, namespace)))
    assert not ray_compat.has_api_server()
    stored["dashboard", "dashboard"] = b"127.0.0.1:8265"
    assert ray_compat.has_api_server()


def test_no_cluster_starts_once_a_replaced_function_is_gone(monkeypatch):
    monkeypatch.setattr(ray, "init", init := Mock())
    monkeypatch.delattr(utils, "get_entrypoint_name")
    with pytest.raises(AttributeError, match="get_entrypoint_name"):
        ray_compat.start_cluster("a title", dashboard=False)
    init.assert_not_called()


def test_the_started_processes_are_listed(monkeypatch):
    assert "self.all_processes[ray_constants.PROCESS_TYPE_RAYLET] = [process_info]" in source_of("_private/node.py")
    info = services.ProcessInfo._make(None for _ in services.ProcessInfo._fields)._replace(process=Mock(pid=7))
    monkeypatch.setattr(worker, "_global_node", SimpleNamespace(all_processes={"raylet": [info]}))
    assert ray_compat.started_pids() == [7]


def test_the_drivers_that_live_are_listed(tables):
    jobs = gcs_pb2.JobTableData(driver_pid=7), gcs_pb2.JobTableData(driver_pid=8, is_dead=True)
    tables.get_job_table.return_value = [job.SerializeToString() for job in jobs]
    assert ray_compat.driver_pids() == [7]


def test_the_autoscalers_groups_are_read(tables):
    group = autoscaler_pb2.NodeGroupConfig(resources={"CPU": 8, "GPU": 1}, max_count=-1)
    tables.get_internal_kv.return_value = autoscaler_pb2.ClusterConfig(node_group_configs=[group]).SerializeToString()
    assert ray_compat.autoscaler_groups() == [({"CPU": 8, "GPU": 1}, -1)]
    tables.get_internal_kv.return_value = None
    assert ray_compat.autoscaler_groups() == []


def test_free_resources_are_listed_by_the_nodes_id(tables):
    free = gcs_pb2.AvailableResources(node_id=b"\xab", resources_available={"CPU": 1.5})
    tables.get_all_available_resources.return_value = [free.SerializeToString()]
    assert ray_compat.available_resources_per_node() == {"ab": {"CPU": 1.5}}


def test_a_locks_record_is_stored_read_and_removed(monkeypatch):
    stored = {}
    client = SimpleNamespace(
        internal_kv_put=lambda key, value, overwrite, namespace: overwrite and stored.update({(namespace, key): value}),
        internal_kv_get=lambda key, namespace: stored.get((namespace, key)),
        internal_kv_del=lambda key, by_prefix, namespace: stored.pop((namespace, key)),
    )
    monkeypatch.setattr(internal_kv, "global_gcs_client", client)
    machine_lock._store("machine:vm", machine_lock.State(settled="ticket"))
    assert list(stored) == [(b"rollmesh", b"machine:vm")]
    assert machine_lock.stored_state("vm").settled == "ticket"
    machine_lock._store("machine:vm", None)
    assert not stored and machine_lock.stored_state("vm") == machine_lock.State()


def test_an_actor_has_an_id_and_answers_a_ping():
    identity = ray.ActorID.from_random()
    handle = SimpleNamespace(_actor_id=ray.actor.ActorHandle._actor_id.fget(SimpleNamespace(_ray_actor_id=identity)))
    assert ray_compat.actor_id(handle) == identity.hex()
    actor = PolicyLock.__ray_metadata__.modified_class()
    handle = SimpleNamespace(__ray_ready__=SimpleNamespace(remote=actor.__ray_ready__))
    assert ray_compat.ping(handle)


def test_a_replicas_port_goes_to_loopback(monkeypatch):
    from ray.serve._private import replica

    source = source_of("serve/_private/replica.py")
    assert '= add_port_to_grpc_server(self._server, "[::]:0")' in source and "add_insecure_port" not in source
    monkeypatch.setattr(replica, "add_port_to_grpc_server", add := create_autospec(replica.add_port_to_grpc_server))
    ray_compat.bind_replica_to_loopback()
    assert replica.add_port_to_grpc_server("server", "[::]:0") is add.return_value
    add.assert_called_once_with("server", "127.0.0.1:0")


@pytest.mark.parametrize("lock", [machine_lock.MachineLock, PolicyLock], ids=["machine", "policy"])
def test_a_job_of_the_first_release_can_unpickle_a_locks_class(lock):
    private = {f"rollmesh.actors.machine_lock:{name}" for name in ("_store", "_state_key", "_process_key", "_killed")}
    released = {
        f"{module}:{entry.partition('(')[0]}"
        for block in re.split(r"\n(?! )", (ROOT / "tests/fixtures/names-1.txt").read_text().strip())
        for module, *entries in [block.split()]
        for entry in entries
    }
    needed = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if name == "subimport":
                return lambda whole: needed.add(whole)
            needed.add(f"{module}:{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(ray.cloudpickle.dumps(lock.__ray_metadata__.modified_class))).load()
    ours = {name for name in needed if name.startswith("rollmesh")}
    assert ours and not ours - released - private
