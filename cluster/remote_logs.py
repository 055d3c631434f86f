"""Brings the logs of nodes that do not see the run folder into it."""

import asyncio
import logging
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NoReturn

import ray
from ray.exceptions import RayError

from rollmesh.actors import ray_compat
from rollmesh.actors.common import brief, on_node
from rollmesh.actors.log_spool import NAMESPACE, News, read_spool, spool_key
from rollmesh.utils.logs import BoundedLog
from rollmesh.utils.shutdown import in_thread

log = logging.getLogger(__name__)

EVERY_SECONDS = 10.0
_ANSWER_SECONDS = 15.0
_read_spool = ray.remote(read_spool)
_bounded = cache(BoundedLog)


class RemoteLogs:
    """A task on the node reads them, so the last lines of a process that has crashed come too."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._read: dict[str, dict[str, int]] = defaultdict(dict)

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(EVERY_SECONDS)
            await self.fetch()

    async def fetch(self, last: bool = False) -> None:
        """No trouble with a log is the run's."""
        try:
            nodes = await asyncio.wait_for(in_thread(lambda: self._nodes(last)), _ANSWER_SECONDS)
        except (RayError, OSError) as error:
            log.warning("the logs of other nodes were not fetched: %s", brief(error))
            return
        await asyncio.gather(*(self._fetch_from(node, last) for node in nodes))

    def _nodes(self, last: bool) -> list[str]:
        keys = {node["NodeID"]: spool_key(self._folder, node["NodeID"]) for node in ray_compat.nodes() if node["Alive"]}
        nodes = [node for node, key in keys.items() if ray_compat.kv_get(key, NAMESPACE)]
        for node in {*nodes, *self._read} if last else ():
            ray_compat.kv_delete(spool_key(self._folder, node), NAMESPACE)
        return nodes

    async def _fetch_from(self, node: str, last: bool) -> None:
        reading = _read_spool.options(max_retries=0, **on_node(node)).remote(self._folder, self._read[node], last)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                self._append(node, await reading)
        except (RayError, OSError) as error:
            log.warning("the logs of node %s were not fetched: %s", node, brief(error))
        finally:
            ray.cancel(reading)

    def _append(self, node: str, news: News) -> None:
        for name, (lines, read) in news.items():
            with (path := Path(self._folder, name)).open("ab") as file:
                file.write(lines)
            self._read[node][name] = read
            _bounded(path).cut()
