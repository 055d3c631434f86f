"""Where a node that does not see the run folder keeps its logs, until the driver fetches them."""

import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path

import ray

from rollmesh.actors import ray_compat

NAMESPACE = "rollmesh"
News = dict[str, tuple[bytes, int]]
"""By a log's name, its new lines and how far it has then been read."""


def open_spool(folder: str) -> Path:
    """This node's stand-in for the log folder."""
    (spool := _spool(folder)).mkdir(parents=True, exist_ok=True)
    ray_compat.kv_put(spool_key(folder, ray.get_runtime_context().get_node_id()), b"open", NAMESPACE)
    return spool


def spool_key(folder: str, node: str) -> str:
    """In the cluster's key-value store, once the node has a spool."""
    return f"logs:{node}:{folder}"


def read_spool(folder: str, read: Mapping[str, int], last: bool) -> News:
    """The `last` reading removes the spool."""
    news = {}
    for path in _spool(folder).glob("*.log"):
        with path.open("rb") as file:
            start = read.get(path.name, 0)
            start = file.seek(start if start <= path.stat().st_size else 0)  # else its middle has been cut out
            text = file.read()
        if lines := text if last else text[: text.rfind(b"\n") + 1]:
            news[path.name] = lines, start + len(lines)
    if last:
        shutil.rmtree(_spool(folder), ignore_errors=True)
    return news


def _spool(folder: str) -> Path:
    context = ray.get_runtime_context()
    name = f"rollmesh-{zlib.crc32(folder.encode(errors='replace')):08x}-{context.get_node_id()[:8]}"
    return Path(context.get_temp_dir(), context.get_session_name(), "logs", name)
