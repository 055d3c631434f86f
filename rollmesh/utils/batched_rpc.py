"""Calls that are ready together travel as one, and their answers come back as each is ready.

A remote call costs milliseconds however little it carries, so one call an episode would cap the whole mesh. With
answers streamed, a slow call never holds up those that it travelled with.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from rollmesh.errors import Fault, InputError, RunError
from rollmesh.utils import tracing

Answers = list[tuple[int, Any]]
"""Results or exceptions, each with the position of its call; and at position `TRACE`, the callee's trace events."""
TRACE = -1

_Waiting = list[tuple[Any, float | None, asyncio.Future[Any]]]
"""Calls, each with its limit and the future for its answer."""

GATHER_SECONDS = 0.001
MOST_CALLS = 64
"""In one trip. If all episodes moved from process to process as one, only one process would ever be at work."""


class BatchedRpc:
    """The caller's side. If `send` itself fails, each unanswered call raises what `lost` makes of the error.

    A call waits a moment for others to join its batch, unless it is alone under way or calls always come `singly`.
    """

    def __init__(
        self,
        send: Callable[[list[Any]], AsyncIterator[Answers]],
        lost: Callable[[BaseException], Exception],
        singly: bool = False,
    ) -> None:
        self._send, self._lost, self._singly = send, lost, singly
        self._waiting: _Waiting = []
        self._travelling: set[asyncio.Task[None]] = set()

    async def call(self, call: Any, limit: float | None = None) -> Any:
        """Raises `TimeoutError` after `limit` seconds."""
        if len(self._waiting) in (0, MOST_CALLS):
            self._waiting = []
            task = asyncio.create_task(self._travel(self._waiting))
            self._travelling.add(task)
            task.add_done_callback(self._travelling.discard)
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((call, limit, future))
        result = await future
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                del result, future  # a cycle through the traceback would keep the caller's images
        return result

    async def _travel(self, batch: _Waiting) -> None:
        quiet = len(batch) == len(self._travelling) == 1
        if not (self._singly or quiet) and len(batch) < MOST_CALLS:
            await asyncio.sleep(GATHER_SECONDS)
        if batch is self._waiting:
            self._waiting = []
        wanted = [(call, future) for call, _, future in batch if not future.done()]
        later = asyncio.get_running_loop().call_later
        timers = [later(limit, _expire, batch, limit) for limit in {limit for _, limit, _ in batch} if limit]
        failure: BaseException = ConnectionError("the answers ended early")
        try:
            if wanted:
                async for answers in self._send([call for call, _ in wanted]):
                    for index, result in answers:
                        if index == TRACE:
                            tracing.adopt(result)
                        elif not wanted[index][1].done():
                            wanted[index][1].set_result(result)
        except Exception as error:
            failure = error
        finally:
            for timer in timers:
                timer.cancel()
            for _, future in wanted:
                if not future.done():
                    future.set_result(self._lost(failure))


def _expire(batch: _Waiting, passed: float) -> None:
    for _, limit, future in batch:
        if limit == passed and not future.done():
            future.set_result(TimeoutError())


async def answer(calls: Sequence[Any], handle: Callable[[Any], Awaitable[Any]]) -> AsyncIterator[Answers]:
    """The callee's side: handles all calls at once. rollmesh's own errors go back to their caller alone."""

    async def attempt(index: int) -> tuple[int, Any]:
        try:
            return index, await handle(calls[index])
        except (Fault, InputError, RunError) as error:
            return index, error

    ready: asyncio.Queue[asyncio.Task[tuple[int, Any]]] = asyncio.Queue()
    tasks = [asyncio.create_task(attempt(index)) for index in range(len(calls))]
    for task in tasks:
        task.add_done_callback(ready.put_nowait)
    left = len(tasks)
    while left:
        done = [await ready.get()]
        if len(done) + ready.qsize() < left:
            await asyncio.sleep(GATHER_SECONDS)
        done += [ready.get_nowait() for _ in range(ready.qsize())]
        left -= len(done)
        events = tracing.drain()
        yield [*([(TRACE, events)] if events else []), *(task.result() for task in done)]
