"""Calls a reward or a tool of the user's without holding up the other episodes of the process."""

import asyncio
import threading
from collections.abc import Mapping
from typing import Any

from rollmesh.harness.agent_thread import AgentThread, NeedsMainThread
from rollmesh.harness.validate import awaited
from rollmesh.utils.functions import Function

_use_timers: set[str] = set()


async def call(function: Function, offered: Mapping[str, Any]) -> Any:
    """An async function runs on this loop, and a plain one on a thread, which is interrupted if it is given up.

    A plain one that sets a timer signal is stopped there, and is called on the main thread from then on.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if function.is_async or (on_main_thread and function.title in _use_timers):
        return await awaited(function(offered))
    thread = AgentThread(lambda: function(offered), lambda: None, function.title)
    try:
        await thread.ended.wait()
    except asyncio.CancelledError:
        thread.interrupt()
        raise
    if isinstance(thread.error, NeedsMainThread) and on_main_thread:
        _use_timers.add(function.title)
        return await call(function, offered)
    if thread.error:
        raise thread.error
    return thread.result
