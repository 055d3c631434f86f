"""Lets `breakpoint()` work in a reward or a tool, of which many calls run at once, each on a thread of its own."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rollmesh.harness.agent_thread import THREAD_NAME
from rollmesh.utils.cpython_compat import caller_frame


@contextmanager
def one_breakpoint_at_a_time() -> Iterator[None]:
    """A call waits at its breakpoint until the one before it has returned. Another debugger's hook is left alone."""
    if os.environ.get("PYTHONBREAKPOINT") or sys.breakpointhook is not sys.__breakpointhook__:
        yield
        return
    turn = threading.Lock()
    debugged: threading.Thread | None = None

    def stop_here(*, header: str | None = None) -> None:
        nonlocal debugged
        import pdb

        thread = threading.current_thread()
        if thread.name == THREAD_NAME and thread is not debugged:
            with turn:
                if debugged:
                    debugged.join()
                debugged = thread
        debugger = pdb.Pdb()
        if header:
            debugger.message(header)
        debugger.set_trace(caller_frame())

    sys.breakpointhook = stop_here
    try:
        yield
    finally:
        sys.breakpointhook = sys.__breakpointhook__
