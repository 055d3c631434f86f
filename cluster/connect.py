"""Joins the running Ray cluster, or starts a private one. Ray reads its settings on import, so that comes last."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollmesh.cluster.reaper import start_reaper
from rollmesh.errors import InputError
from rollmesh.stopping import threads_at_work

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else, under `uv run`, Ray installs everything again for each worker
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class Cluster:
    """`scratch` is Ray's own folder for this cluster."""

    private: bool
    scratch: str


def find_cluster() -> str | None:
    """The address in RAY_ADDRESS, or else that of `ray start` on this host. A private cluster is never found."""
    given = os.environ.get("RAY_ADDRESS", "")
    if given == "local":
        return None
    if "://" in given:
        raise InputError(f"RAY_ADDRESS={given} is not a head node's host:port. Unset it, or use `ray job submit`")
    if given and given != "auto":
        if not _answers(given):
            raise InputError(f"RAY_ADDRESS={given}: no Ray cluster answers there")
        return given
    marker = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp") / "ray" / "ray_current_cluster"
    if os.access(marker, os.R_OK) and _answers(address := marker.read_text().strip()):  # it outlives a killed cluster
        return address
    if given:
        raise InputError("RAY_ADDRESS=auto, but no Ray cluster runs on this host")
    return None


@contextmanager
def connected(address: str | None) -> Iterator[Cluster]:
    """Call this on the main thread: a private cluster's processes die with the thread that started them."""
    for key, value in _QUIET.items():
        os.environ.setdefault(key, value)
    if address is None or address.startswith(("127.", "localhost:")):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray's switch for staying on loopback, on Linux too
    import ray

    if address is None:
        context = ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    else:
        context = ray.init(address, log_to_driver=False)
    own = ray._private.worker._global_node.all_processes.values()
    reaper = start_reaper(one.process.pid for kind in own for one in kind) if address is None else None
    try:
        yield Cluster(address is None, context.address_info["session_dir"])
    finally:
        # If a thread is still inside one of its calls, Ray ends the whole process on shutdown, silently and with
        # status 1. Then the connection stays open until the command exits.
        if not threads_at_work():
            ray.shutdown()
            if reaper:
                reaper.communicate(timeout=30)


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True
