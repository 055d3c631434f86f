"""The EnvProxies of a task that has a `placement`, as their client sees them. Their nodes may come and go."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollmesh.actors import messages
from rollmesh.actors.common import brief
from rollmesh.config.schema import Timeouts
from rollmesh.errors import Fault
from rollmesh.harness.host_lock import BEATS
from rollmesh.serve.common import streaming
from rollmesh.utils.batched_rpc import BatchedRpc
from rollmesh.utils.waiting import unless_failed

log = logging.getLogger(__name__)


class ProxyLink:
    """Serve would queue the calls for a proxy whose node is gone. Here they fail, so that another proxy gets the retry.

    `in_use` are its open sessions.
    """

    def __init__(self, handle: Any, silence: float) -> None:
        self.in_use: set[str] = set()
        self._name, self._silence = handle.deployment_name, silence
        self._rpc = BatchedRpc(streaming(handle), lambda error: self._lose(f"failed: {brief(error)}"))
        self._lost: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[object]] = {asyncio.create_task(self._keep_alive())}

    @property
    def answers(self) -> bool:
        return not self._lost.done()

    async def call(self, call: Any, limit: float | None = None) -> Any:
        if self.answers:
            return await unless_failed(self._rpc.call(call, limit), self._lost)
        if isinstance(call, messages.Close):  # it may only be slow
            self._tasks.add(closing := asyncio.create_task(self._try(call, limit)))
            closing.add_done_callback(self._tasks.discard)
        raise Fault(f"the {self._name} does not answer")

    async def _keep_alive(self) -> None:
        while True:
            if not await self._try(messages.KeepAlive(frozenset(self.in_use)), self._silence):
                self._lose(f"gave no answer within {self._silence:g} s")
            elif not self.answers:
                self._lost = asyncio.get_running_loop().create_future()
            await asyncio.sleep(2 * self._silence / BEATS)

    async def _try(self, call: Any, limit: float | None) -> bool:
        with suppress(Fault, TimeoutError):
            await self._rpc.call(call, limit)
            return True
        return False

    def _lose(self, how: str) -> Fault:
        if self.answers:
            log.warning("the %s %s", self._name, how)
            self._lost.set_result(Fault(f"the {self._name} {how}"))
        return Fault(f"the {self._name} {how}")


class PlacedProxies:
    def __init__(self, task: str, handles: Sequence[Any], limits: Timeouts) -> None:
        self._task, self._patience = task, limits.lease
        self._links = [ProxyLink(handle, limits.silence) for handle in handles]

    async def emptiest(self) -> ProxyLink:
        """Of those that answer. While there is none, this waits as for a machine."""
        try:
            async with asyncio.timeout(self._patience):
                while not (answering := [link for link in self._links if link.answers]):
                    await asyncio.sleep(0.5)
        except TimeoutError:
            raise Fault(f"no EnvProxy of task {self._task} answered within {self._patience:g} s") from None
        return min(answering, key=lambda link: len(link.in_use))
