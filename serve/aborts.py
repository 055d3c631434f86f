"""Tells the Policy of a request that its caller has given up.

Cancelling the remote call would not do: it carries the requests of other callers too.
"""

import asyncio
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollmesh.errors import Fault
from rollmesh.utils.batched_rpc import GATHER_SECONDS, BatchedRpc

_EARLY_ABORTS = 4096


@dataclass(frozen=True)
class Ticketed:
    ticket: int
    call: Any


@dataclass(frozen=True)
class Abort:
    ticket: int


class AbortingRpc:
    """The caller's side. A call that is cancelled or times out is followed by its `Abort`."""

    def __init__(self, rpc: BatchedRpc) -> None:
        self._rpc = rpc
        self._aborting: set[asyncio.Task[None]] = set()

    async def call(self, call: Any, limit: float) -> Any:
        ticket = uuid.uuid4().int
        try:
            return await self._rpc.call(Ticketed(ticket, call), limit)
        except (asyncio.CancelledError, TimeoutError):
            # By a timer, so that a loop which is cancelling all its tasks to end is left with no new one.
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._start_abort, ticket, limit)
            raise

    def _start_abort(self, ticket: int, limit: float) -> None:
        task = asyncio.create_task(self._abort(ticket, limit))
        self._aborting.add(task)
        task.add_done_callback(self._aborting.discard)

    async def _abort(self, ticket: int, limit: float) -> None:
        with suppress(Fault, TimeoutError):  # then the replica is gone, and the request with it
            await self._rpc.call(Abort(ticket), limit)


class Abortable:
    """The callee's side: `handle`, cancelled when a call's `Abort` comes."""

    def __init__(self, handle: Callable[[Any], Awaitable[Any]]) -> None:
        self._handle = handle
        self._running: dict[int, asyncio.Timeout] = {}
        self._early: OrderedDict[int, None] = OrderedDict()  # an abort may overtake its call

    async def __call__(self, call: Any) -> Any:
        match call:
            case Abort(ticket) if ticket in self._running:
                self._running.pop(ticket).reschedule(0)
            case Abort(ticket):
                self._early[ticket] = None
                if len(self._early) > _EARLY_ABORTS:
                    self._early.popitem(last=False)
            case Ticketed(ticket, inner):
                return await self._run(ticket, inner)
            case _:
                return await self._handle(call)

    async def _run(self, ticket: int, call: Any) -> Any:
        if ticket in self._early:
            return None
        try:
            async with asyncio.timeout(None) as self._running[ticket]:
                return await self._handle(call)
        except TimeoutError:
            if ticket in self._running:  # not the abort's doing
                raise
        finally:
            self._running.pop(ticket, None)
