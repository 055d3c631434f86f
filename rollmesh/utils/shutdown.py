"""Stopping on request, between the things that must not be cut short."""

import asyncio
import atexit
import contextvars
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

from rollmesh.errors import Interrupted
from rollmesh.utils.cpython_compat import running_loop_set_aside

T = TypeVar("T")
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
STOPPING = "stopping; press Ctrl-C again to stop without saving"
_CALLS: WeakSet[Future[Any]] = WeakSet()
_idle_loops: list[asyncio.AbstractEventLoop] = []


class StopHandler:
    """Handles Ctrl-C and SIGTERM. The first calls `ask`, and any later one `force`, or else ends the process at once.

    That is as safe as a kill: saves are atomic, and the watchdog or the janitor cleans up.
    """

    def __init__(self, ask: Callable[[], None], force: Callable[[], None] | None = None) -> None:
        self._ask, self._force = ask, force
        self.received = 0

    def __call__(self, *_: object) -> None:
        self.received += 1
        if self.received == 1:
            self._ask()
        elif self._force:
            self._force()
        else:
            os._exit(1)

    @contextmanager
    def installed(self) -> Iterator["StopHandler"]:
        with restoring_signals() as numbers:
            for number in numbers:
                signal.signal(number, self)
            yield self


@contextmanager
def restoring_signals() -> Iterator[list[signal.Signals]]:
    """Puts the stop signals' handlers back afterwards. Yields the signals, or none unless this is the main thread."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}
    try:
        yield list(earlier)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


class Stopper:
    def __init__(self) -> None:
        self._asked = asyncio.Event()

    @classmethod
    def on_signals(cls) -> "Stopper":
        """Ctrl-C or SIGTERM asks it, for as long as the running loop lasts. A second one ends the process."""
        stopper = cls()
        handler = StopHandler(stopper.ask)
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, handler)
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
    """Like `asyncio.run`, but the next call gets the same loop, to which a user's semaphore or client is bound.

    It stays on this thread in a notebook too, since a user's code may need the main one.
    """
    if _idle_loops:
        loop = _idle_loops.pop()
    else:
        atexit.register((loop := asyncio.new_event_loop()).close)
    with running_loop_set_aside():
        try:
            return loop.run_until_complete(work)
        finally:
            if left := asyncio.all_tasks(loop):
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
            _idle_loops.append(loop)


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`; on another thread where this one already runs a loop, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as other:
            return other.submit(contextvars.copy_context().run, asyncio.run, work).result()
    return asyncio.run(work)


def threads_at_work() -> bool:
    """Whether a call of `in_thread` has not returned yet."""
    return not all(call.done() for call in list(_CALLS))
