"""What rollmesh uses of CPython that the language does not promise."""

import ctypes
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TextIO


def caller_frame() -> FrameType:
    """The frame from which the function that calls this one was called."""
    return sys._getframe(2)


def raise_in_thread(thread: threading.Thread, error: type[BaseException]) -> None:
    """The thread raises it as it next runs Python code, so not before a blocking call has returned."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error))


def filter_writes(stream: TextIO, change: Callable[[str], str]) -> None:
    """Pass all that is written to the stream through `change`, unless it has a filter already.

    CPython's text streams take attributes, and `print`, `writelines` and tracebacks look `write` up on the instance.
    """
    if "write" in vars(stream):
        return
    write = stream.write

    def filtered(text: str) -> int:
        write(change(text))
        return len(text)

    stream.write = filtered  # type: ignore[method-assign]
