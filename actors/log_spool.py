"""Where a node that does not see the run folder keeps its logs, until the driver fetches them."""

import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path

import ray

from rollmesh.actors import ray_compat
from rollmesh.utils.redaction import known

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
    """What has been `read` is noted, for a driver that resumes after a kill. The `last` reading removes the spool."""
    news, spool = {}, _spool(folder)
    for path in spool.glob("*.log"):
        noted = path.with_suffix(".read")
        if path.name in read:
            noted.write_text(str(read[path.name]))
        with path.open("rb") as file:
            start = int(noted.read_text() or 0) if noted.exists() else 0
            start = file.seek(start if start <= path.stat().st_size else 0)  # else its middle has been cut out
            text = file.read()
        if lines := text if last else text[: text.rfind(b"\n") + 1]:
            for secret in (one.encode(errors="replace") for one in known()):  # the driver does not know this node's
                lines = lines.replace(secret, b"*" * len(secret))
            news[path.name] = lines, start + len(lines)
    if last:
        shutil.rmtree(spool, ignore_errors=True)
    return news


def _spool(folder: str) -> Path:
    context = ray.get_runtime_context()
    name = f"rollmesh-{zlib.crc32(folder.encode(errors='replace')):08x}-{context.get_node_id()[:8]}"
    return Path(context.get_temp_dir(), context.get_session_name(), "logs", name)
