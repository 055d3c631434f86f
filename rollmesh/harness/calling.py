"""Calls a reward or a tool of the user's without holding up the other episodes of the process."""

import asyncio
from collections.abc import Mapping
from typing import Any

from rollmesh.harness.agent_thread import AgentThread
from rollmesh.utils.functions import Function


async def call(function: Function, offered: Mapping[str, Any]) -> Any:
    """An async function runs on this loop, and a plain one on a thread, which is interrupted if it is given up."""
    if function.is_async:
        return await function(offered)
    thread = AgentThread(lambda: function(offered), lambda: None, function.title)
    try:
        await thread.ended.wait()
    except asyncio.CancelledError:
        thread.interrupt()
        raise
    if thread.error:
        raise thread.error
    return thread.result
