"""Calls that are ready together travel as one, and their answers come back as each is ready.

A remote call costs milliseconds however little it carries, so one call an episode would cap the whole mesh. With
answers streamed, a slow call never holds up those that it travelled with.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from rollmesh import tracing
from rollmesh.errors import Fault, InputError, RunError

Answers = list[tuple[int, Any]]
"""Results or exceptions, each with the position of its call; and at position `TRACE`, the callee's trace events."""
TRACE = -1

GATHER_SECONDS = 0.001


class Relay:
    """The caller's side. If `send` itself fails, each unanswered call raises what `lost` makes of the error.

    Where calls come `singly`, none waits for company.
    """

    def __init__(
        self,
        send: Callable[[list[Any]], AsyncIterator[Answers]],
        lost: Callable[[BaseException], Exception],
        singly: bool = False,
    ) -> None:
        self._send, self._lost, self._singly = send, lost, singly
        self._waiting: list[tuple[Any, asyncio.Future[Any]]] = []
        self._travelling: set[asyncio.Task[None]] = set()

    async def call(self, call: Any) -> Any:
        if not self._waiting:
            task = asyncio.create_task(self._travel())
            self._travelling.add(task)
            task.add_done_callback(self._travelling.discard)
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((call, future))
        result = await future
        if isinstance(result, Exception):
            raise result
        return result

    async def _travel(self) -> None:
        if not self._singly:
            await asyncio.sleep(GATHER_SECONDS)
        batch, self._waiting = [(call, future) for call, future in self._waiting if not future.done()], []
        failure: BaseException = ConnectionError("the answers ended early")
        try:
            if batch:
                async for answers in self._send([call for call, _ in batch]):
                    for index, result in answers:
                        if index == TRACE:
                            tracing.adopt(result)
                        elif not batch[index][1].done():
                            batch[index][1].set_result(result)
        except Exception as error:
            failure = error
        finally:
            for _, future in batch:
                if not future.done():
                    future.set_result(self._lost(failure))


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
