"""What rollmesh uses of CPython that the language does not promise."""

import _signal
import asyncio
import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import Any, TextIO


def caller_frame() -> FrameType:
    """The frame from which the function that calls this one was called."""
    return sys._getframe(2)


def raise_in_thread(thread: threading.Thread, error: type[BaseException]) -> None:
    """The thread raises it as it next runs Python code, so not before a blocking call has returned."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error))


def filter_writes(stream: TextIO, change: Callable[[str], str]) -> None:
    """Pass all that is written to the stream through `change`, unless it has that filter already.

    CPython's text streams take attributes, and `print`, `writelines` and tracebacks look `write` up on the instance.
    """
    filters = vars(stream).setdefault("rollmesh_filters", [])
    if change in filters:
        return
    filters.append(change)
    write = stream.write

    def filtered(text: str) -> int:
        write(change(text))
        return len(text)

    stream.write = filtered  # type: ignore[method-assign]


def before_timer_signals(notice: Callable[[], None]) -> None:
    """From now on, call `notice` before any code sets a timer or its signal's handler.

    `signal.signal` looks `_signal.signal` up on each call, so it is reached however it was imported.
    """
    timers = signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF

    def wrap(module: Any, name: str, applies: Callable[[Any], bool]) -> None:
        @wraps(original := getattr(module, name))
        def noticed(first: Any, *others: Any) -> Any:
            if applies(first):
                notice()
            return original(first, *others)

        setattr(module, name, noticed)

    wrap(_signal, "signal", timers.__contains__)
    wrap(signal, "alarm", lambda _: True)
    wrap(signal, "setitimer", lambda _: True)


@contextmanager
def running_loop_set_aside() -> Iterator[None]:
    """Lets this thread run another event loop, while the one that called it, such as a notebook's, waits."""
    loop = asyncio._get_running_loop()
    task = loop and asyncio.current_task(loop)
    if loop and task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if loop and task:
            asyncio._enter_task(loop, task)
