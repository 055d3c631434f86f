"""Runs a user's function on a thread of its own, so that it may block."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from rollmesh.errors import EnvFault
from rollmesh.utils.cpython_compat import before_timer_signals, raise_in_thread
from rollmesh.utils.redaction import describe

THREAD_NAME = "agent"
_this_thread = threading.local()


class NeedsMainThread(EnvFault):
    """The function set a timer signal. On another thread that fails, which checkers take for a wrong answer."""


class _Stop(BaseException):
    """Passes through `except Exception`."""


def _stop_at_timer() -> None:
    if owner := getattr(_this_thread, "owner", None):
        owner.set_timer = True
        raise _Stop


before_timer_signals(_stop_at_timer)


class AgentThread:
    """Once it has `ended`, with every task and worker thread of its loop, it has a `result` or an `error`."""

    def __init__(self, function: Callable[[], Any], on_end: Callable[[], None], who: str = "the agent") -> None:
        self.ended = asyncio.Event()
        self.result: Any = None
        self.error: Exception | None = None
        self.set_timer = False
        self._function, self._on_end, self._who = function, on_end, who
        self._home = asyncio.get_running_loop()
        self._task: asyncio.Task[Any] | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        """Cancel the function, and wait for it. If that wait is cancelled in turn, the thread is interrupted."""
        self._stopping = True
        if task := self._task:
            with suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)
        try:
            await self.ended.wait()
        finally:
            self.interrupt()

    def interrupt(self) -> None:
        """The only way to end a busy loop in a process that other episodes go on using."""
        if not self.ended.is_set() and self._thread.is_alive():
            raise_in_thread(self._thread, SystemExit)

    def _run(self) -> None:
        _this_thread.owner = self
        try:
            result = self._function()  # outside any event loop, since a plain function may start its own
            self.result = asyncio.run(self._main(result)) if inspect.isawaitable(result) else result
        except BaseException as error:
            self.error = (
                error if isinstance(error, Exception) else RuntimeError(f"{self._who} raised {describe(error)}")
            )
        if self.set_timer:
            self.error = NeedsMainThread(
                f"{self._who} uses signal.alarm or its kin, which work only on the main thread, and it runs on "
                "another. Run that check in a process of its own"
            )
        with suppress(RuntimeError):  # nobody is left to tell
            self._home.call_soon_threadsafe(self._end)

    async def _main(self, work: Awaitable[Any]) -> Any:
        self._task = asyncio.current_task()
        if self._task and self._stopping:
            self._task.cancel()
        return await work

    def _end(self) -> None:
        self.ended.set()
        self._on_end()
