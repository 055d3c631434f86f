"""Every part of Ray that rollmesh uses and that Ray does not promise to keep: private ones, and its developer API.

`tests/actors/test_ray_compat.py` fails when one changes. Each part is imported only as it is used, since Ray reads its
settings on import, local mode does without it, and Serve, Train and Tune would slow the start of every actor.
"""

import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

DEVELOPER_API = {
    "ActorDiedError": "ray.exceptions",
    "ActorUnavailableError": "ray.exceptions",
    "available_resources": "ray",
    "available_resources_per_node": "ray._private.state",
    "nodes": "ray",
    "Counter": "ray.util.metrics",
    "Gauge": "ray.util.metrics",
    "Histogram": "ray.util.metrics",
    "get_deployment_handle": "ray.serve",
    "get_replica_context": "ray.serve",
    "Backend": "ray.train.backend",
    "BackendConfig": "ray.train.backend",
    "DataParallelTrainer": "ray.train.v2.api.data_parallel_trainer",
    "Searcher": "ray.tune.search",
}
"""Names that this module passes on as they are, and where Ray has them."""

VERBOSE_LOGGERS = "ray.serve", "ray._private.worker", "ray.widgets.util"
"""They write to the terminal of a program that connects."""

# The dashboard's process asks three clouds' metadata services where it is, even with usage
# reports off. With a proxy of no known kind, those requests fail before they open a socket.
_UNUSABLE_PROXY = {"http_proxy": "none://none", "no_proxy": "127.0.0.1,localhost"}


# Only a dashboard reads these reports. On a few cores, each process that wakes holds up all of torch's threads.
_NO_REPORTS = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}


def __getattr__(name: str) -> Any:
    if name not in DEVELOPER_API:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{DEVELOPER_API[name]}:{name}")


def start_cluster(title: str, dashboard: bool) -> str | None:
    """Start a cluster on loopback, and connect to it. Returns the address of its dashboard, if that runs.

    Without one, it does without three processes that Ray would start all the same.
    """
    from ray._private.node import Node

    options: dict[str, Any] = {"dashboard_host": "127.0.0.1", "_node_ip_address": "127.0.0.1"}
    with ExitStack() as changes:
        if not dashboard:
            options["_system_config"] = dict(_NO_REPORTS)
            for starter in "start_api_server", "start_monitor", "start_log_monitor":
                changes.enter_context(_replaced(Node, starter, lambda *_, **__: None))
        return _init("local", title, include_dashboard=dashboard, **options)


def join_cluster(address: str, title: str) -> str | None:
    """Returns the address of the cluster's dashboard, if that runs."""
    return _init(address, title)


def started_pids() -> list[int]:
    """Of the processes that `start_cluster` started."""
    from ray._private import worker

    return [info.process.pid for infos in worker._global_node.all_processes.values() for info in infos]


def driver_pids() -> list[int]:
    """Of the jobs that are connected now. The public list of jobs needs the dashboard."""
    from ray._private import state

    return [job["DriverPid"] for job in state.jobs() if not job["IsDead"]]


def autoscaler_groups() -> list[tuple[dict[str, float], int]]:
    """For each kind of node that an autoscaler may start, its resources and how many: -1 for any number."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return [(dict(group.resources), group.max_count) for group in config.node_group_configs] if config else []


def actor_id(actor: Any) -> str:
    return actor._actor_id.hex()


def ping(actor: Any) -> Any:
    """A call that every actor answers, whatever its class."""
    return actor.__ray_ready__.remote()


def kv_get(key: str, namespace: str) -> bytes | None:
    """From the cluster's key-value store, which outlives every job and actor."""
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key, namespace=namespace)


def kv_put(key: str, value: bytes, namespace: str) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value, namespace=namespace)


def kv_delete(key: str, namespace: str) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_del(key, namespace=namespace)


def has_api_server() -> bool:
    """A private cluster without a dashboard has none."""
    from ray._private.ray_constants import DASHBOARD_ADDRESS, KV_NAMESPACE_DASHBOARD

    return kv_get(DASHBOARD_ADDRESS, KV_NAMESPACE_DASHBOARD.decode()) is not None


def bind_replica_to_loopback() -> None:
    """Serve opens a gRPC port on all interfaces in each replica, just after its constructor, with no option for it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _address: add_port(server, "127.0.0.1:0")


def without_datasets(trainer: Any) -> None:
    """Train would start a process to hand out data sets, even where it has none."""
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback

    _drop_callback(trainer, DatasetsCallback)


def without_cleaner(trainer: Any) -> None:
    """Train's cleaner of placement groups needs the API server. Looking for none, it holds up the end by 12 s."""
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    _drop_callback(trainer, PlacementGroupCleanerCallback)


def _drop_callback(trainer: Any, kind: type) -> None:
    create = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [one for one in create() if not isinstance(one, kind)]


def _init(address: str, title: str, **options: Any) -> str | None:
    """`ray.init`, changed in two things that it has no option for."""
    import ray
    from ray._private import services, utils

    with (
        _replaced(utils, "get_entrypoint_name", lambda: title),  # else it is the command line, secrets and all
        _replaced(services, "start_api_server", _with_unusable_proxy()(services.start_api_server)),
    ):
        job = ray.job_config.JobConfig(metadata={"job_name": title})
        return ray.init(address, log_to_driver=False, job_config=job, **options).dashboard_url or None


@contextmanager
def _replaced(module: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, function)
    try:
        yield
    finally:
        setattr(module, name, original)


@contextmanager
def _with_unusable_proxy() -> Iterator[None]:
    earlier = {name: os.environ[name] for name in _UNUSABLE_PROXY if name in os.environ}
    os.environ.update(_UNUSABLE_PROXY)
    try:
        yield
    finally:
        for name in _UNUSABLE_PROXY:
            del os.environ[name]
        os.environ.update(earlier)
