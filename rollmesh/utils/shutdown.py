"""Stopping on request, between the things that must not be cut short."""

import asyncio
import atexit
import contextvars
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakSet

from rollmesh.errors import Interrupted

T = TypeVar("T")
_CALLS: WeakSet[Future[Any]] = WeakSet()
_idle_loops: list[asyncio.AbstractEventLoop] = []


class Stopper:
    def __init__(self) -> None:
        self._asked = asyncio.Event()

    @classmethod
    def on_signals(cls) -> "Stopper":
        """Ctrl-C or SIGTERM asks it. A second one ends the process, for commands that a kill does not harm."""
        stopper, loop = cls(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, lambda: os._exit(1) if stopper.asked else stopper.ask())
        return stopper

    @property
    def asked(self) -> bool:
        return self._asked.is_set()

    def ask(self) -> None:
        self._asked.set()

    async def unless_asked(self, work: Awaitable[T]) -> T:
        """Do the work; if a stop is asked for first, cancel it and raise `Interrupted`."""
        working, waiting = asyncio.ensure_future(work), asyncio.create_task(self._asked.wait())
        try:
            if not self.asked:
                await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            raise Interrupted("stopped on request")
        finally:
            working.cancel()
            waiting.cancel()


def in_thread(blocking: Callable[[], T]) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, but on a daemon thread, so that stopping need not wait for it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    _CALLS.add(future)

    def run() -> None:
        try:
            future.set_result(blocking())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


def on_lasting_loop(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but the next call gets the same loop, to which a user's semaphore or client is bound."""
    if _idle_loops:
        loop = _idle_loops.pop()
    else:
        atexit.register((loop := asyncio.new_event_loop()).close)
    try:
        return loop.run_until_complete(work)
    finally:
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
        _idle_loops.append(loop)


def run_to_end(work: Coroutine[Any, Any, T], run: Callable[[Coroutine[Any, Any, T]], T] = asyncio.run) -> T:
    """`asyncio.run`; on another thread where this one already runs a loop, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as other:
            return other.submit(contextvars.copy_context().run, run, work).result()
    return run(work)


def threads_at_work() -> bool:
    """Whether a call of `in_thread` has not returned yet."""
    return not all(call.done() for call in list(_CALLS))
