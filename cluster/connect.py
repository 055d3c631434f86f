"""Joins the running Ray cluster, or starts a private one. Ray reads its settings on import, so that comes last."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollmesh.cluster.reaper import start_reaper
from rollmesh.errors import InputError
from rollmesh.stopping import threads_at_work

ADDRESS = "address"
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
        and (kept := noted_address(folder / ADDRESS))
    ):
        return kept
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
        try:
            context = ray.init(address, log_to_driver=False)
        except ray.exceptions.AuthenticationError:
            raise InputError(
                f"the Ray cluster at {address} needs its token, in ~/.ray/auth_token or RAY_AUTH_TOKEN. "
                "With RAY_ADDRESS=local a run starts a private cluster instead"
            ) from None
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
