"""Joins the running Ray cluster, or starts a private one. Ray reads its settings on import, so that comes last."""

import logging
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rollmesh.actors import ray_compat
from rollmesh.cluster.watchdog import start_watchdog
from rollmesh.errors import InputError, RunError
from rollmesh.utils.process import LocalProcess
from rollmesh.utils.redaction import describe, redact
from rollmesh.utils.shutdown import threads_at_work

log = logging.getLogger(__name__)

ADDRESS = "address"
START_TRIES = 3
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else, under `uv run`, Ray installs everything again for each worker
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process more, whose warnings the Learner does not read
}


@dataclass(frozen=True)
class Cluster:
    """`scratch` is Ray's own folder for this cluster, and `dashboard` the address of that, if it runs."""

    private: bool
    scratch: str
    dashboard: str | None = None

    def describe_dashboard(self) -> str:
        import ray

        here = ray.get_runtime_context().get_node_id()
        (node,) = [node for node in ray_compat.nodes() if node["NodeID"] == here]
        metrics = f"metrics: http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics"
        if not self.dashboard:
            return f"this cluster has no dashboard; {metrics}"
        return f"Ray dashboard: http://{self.dashboard}; {metrics} (`ray get-auth-token` shows their token)"


def find_cluster(policy: str | None = None) -> str | None:
    """The address in RAY_ADDRESS, or else that of `ray start` on this host. A private cluster is never found.

    The cluster that `rollmesh serve` had to start for a `policy` is found by that name alone.
    """
    given = os.environ.get("RAY_ADDRESS", "")
    folder = policy_folder(policy) if policy is not None else None
    if (
        folder
        and given in ("", "auto", "local")
        and _is_own(folder.parent)
        and (served := noted_address(folder / ADDRESS))
    ):
        return served
    if given == "local":
        return None
    if "://" in given:
        raise InputError(f"RAY_ADDRESS={given} is not a head node's host:port. Unset it, or use `ray job submit`")
    if given and given != "auto":
        if not _answers(given):
            raise InputError(f"RAY_ADDRESS={given}: no Ray cluster answers there")
        return given
    if address := noted_address(_temporary() / "ray" / "ray_current_cluster"):
        return address
    if given:
        raise InputError("RAY_ADDRESS=auto, but no Ray cluster runs on this host")
    return None


def noted_address(note: Path) -> str | None:
    """The address in this file, if a cluster answers there: the file outlives a killed one."""
    try:
        address = note.read_text().strip()
    except OSError:
        return None
    return address if _answers(address) else None


def policy_folder(name: str) -> Path:
    """For the logs of a served Policy on this host, and the address of a cluster that was started for it."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}", name):
        raise InputError(f"{name!r} is no name for a Policy: it takes up to 40 letters, digits, '_', '.' and '-'")
    return _temporary() / f"rollmesh-serve-{os.getuid()}" / name


def make_policy_folder(name: str) -> Path:
    folder = policy_folder(name)
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_own(folder.parent):
        raise InputError(f"{folder.parent} is another user's; set RAY_TMPDIR to a folder of your own")
    folder.mkdir(exist_ok=True)
    return folder


@contextmanager
def connected(
    address: str | None, name: str | None = None, dashboard: bool = False, warn: Callable[[str], None] = log.warning
) -> Iterator[Cluster]:
    """Call this on the main thread: a private cluster's processes die with the thread that started them.

    `name` is the job's, and `dashboard` is for a private cluster.
    """
    for key, value in _QUIET.items():
        os.environ.setdefault(key, value)
    if address is None or address.startswith(("127.", "localhost:")):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray's switch for staying on loopback, on Linux too
    import ray

    if ray.is_initialized():  # by the script that called, which goes on using it
        yield Cluster(False, _session_folder())
        return
    title = redact(f"rollmesh {name or ' '.join(sys.argv[1:])}")  # what the dashboard lists the job by
    watchdog = None
    if address is None:
        dashboard_url = _start_private(title, dashboard, warn)
        watchdog = start_watchdog(ray_compat.started_pids())
    else:
        try:
            dashboard_url = ray_compat.join_cluster(address, title)
        except ray.exceptions.AuthenticationError:
            raise InputError(
                f"the Ray cluster at {address} needs its token, in ~/.ray/auth_token or RAY_AUTH_TOKEN. "
                "With RAY_ADDRESS=local a run starts a private cluster instead"
            ) from None
    if dashboard_url:  # it costs an actor, and only the dashboard's Train page reads it
        os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")
    try:
        yield Cluster(address is None, _session_folder(), dashboard_url)
    finally:
        # If a thread is still inside one of its calls, Ray ends the whole process on shutdown, silently and with
        # status 1. Then the connection stays open until the command exits.
        if not threads_at_work():
            ray.shutdown()
            if watchdog:
                watchdog.communicate(timeout=30)


def _start_private(title: str, dashboard: bool, warn: Callable[[str], None]) -> str | None:
    """Ray gives its agents a fixed 15 s to start, which a busy host can miss."""
    import ray

    earlier = set(psutil.Process().children())
    for tries in range(1, START_TRIES + 1):
        try:
            return ray_compat.start_cluster(title, dashboard)
        except Exception as error:
            if not re.search("timed out|timeout", str(error), re.IGNORECASE):
                raise
            log.exception("Ray did not start")
            cause, load = describe(error).partition(". ")[0], f"{os.getloadavg()[0]:.1f} on {os.cpu_count()} core(s)"
        ray.shutdown()
        for process in set(psutil.Process().children()) - earlier:
            with suppress(psutil.NoSuchProcess):
                LocalProcess.of(process.pid).kill()
        if tries < START_TRIES:
            warn(f"Ray did not start in time, with this host's load at {load}. Try {tries + 1} of {START_TRIES}")
    raise RunError(
        f"Ray did not start in {START_TRIES} tries ({cause}). This host's load is {load}: let other work end, join a "
        f"cluster that is up, or set cluster.local=true. Ray's logs are in {_temporary()}/ray/session_latest/logs"
    )


def _session_folder() -> str:
    import ray

    context = ray.get_runtime_context()
    return os.path.join(context.get_temp_dir(), context.get_session_name())


def _temporary() -> Path:
    return Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp")


def _is_own(folder: Path) -> bool:
    return os.path.isdir(folder) and folder.lstat().st_uid == os.getuid()


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True
