"""Times an environment's call, without the time in which other episodes' code kept the event loop from it."""

import asyncio
import time
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_busy = 0.0
_running: ContextVar["Stopwatch | None"] = ContextVar("stopwatch", default=None)


def busy_seconds() -> float:
    """How long environments' calls have had this process's event loop, in all."""
    return _busy


class Stopwatch:
    """`blocked` is how long the call held the event loop without computing, as in `time.sleep` or `requests.get`."""

    def __init__(self) -> None:
        self.blocked = 0.0
        self._began, self._busy_before, self._own = time.monotonic(), _busy, 0.0
        self._queued = self._queued_until = 0.0

    @property
    def seconds(self) -> float:
        neighbours = _busy - self._busy_before - self._own
        return max(time.monotonic() - self._began - neighbours - self._queued, self._own)

    def note_queued(self, since: float) -> None:
        """Its work has waited until now for a thread. Waits that overlap count once."""
        now = time.monotonic()
        self._queued += now - max(since, self._queued_until)
        self._queued_until = now

    @asynccontextmanager
    async def timeout(self, limit: float) -> AsyncIterator[None]:
        """`asyncio.timeout`, by this stopwatch."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self.seconds < limit:
                timer = loop.call_later(limit - self.seconds, check)
            else:
                deadline.reschedule(loop.time())

        async with asyncio.timeout(None) as deadline:
            timer = loop.call_later(limit, check)
            try:
                yield
            finally:
                timer.cancel()

    @types.coroutine
    def timed(self, call: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Awaits the call, and times each stretch that it runs between two waits."""
        global _busy
        error: BaseException | None = None
        while True:
            began, computed = time.monotonic(), time.thread_time()
            token = _running.set(self)
            try:
                awaited = call.send(None) if error is None else call.throw(error)
            except StopIteration as end:
                return end.value
            finally:
                _running.reset(token)
                error, stretch = None, time.monotonic() - began
                _busy += stretch
                self._own += stretch
                self.blocked += stretch - (time.thread_time() - computed)
            try:
                yield awaited
            except BaseException as thrown:
                error = thrown


def time_tasks_and_threads() -> None:
    """On this loop, a call's stopwatch covers the tasks that it starts, and leaves out its waits for a thread."""
    loop = asyncio.get_running_loop()
    if loop.get_task_factory() is None:
        loop.set_task_factory(_timed_task)
        loop.set_default_executor(_Threads(thread_name_prefix="asyncio"))


def _timed_task(loop: asyncio.AbstractEventLoop, call: Any, **options: Any) -> "asyncio.Task[Any]":
    if (watch := _running.get()) is None:
        return asyncio.Task(call, loop=loop, **options)

    async def run() -> Any:
        return await watch.timed(call)

    task = asyncio.Task(run(), loop=loop, **options)
    task.add_done_callback(lambda _: call.close())  # it may be cancelled before it starts
    return task


class _Threads(ThreadPoolExecutor):
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        watch, submitted = _running.get(), time.monotonic()

        def run() -> T:
            if watch:
                watch.note_queued(submitted)
            return function(*args, **kwargs)

        return super().submit(run)
