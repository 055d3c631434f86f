"""Runs the driver's event loop, and lets Ctrl-C and SIGTERM stop it."""

import asyncio
import os
import signal
import threading
from collections.abc import Awaitable, Callable

from rollmesh.driver.run import Run
from rollmesh.errors import Interrupted
from rollmesh.utils.shutdown import on_lasting_loop, run_to_end


def run_until_stopped(run: Run, main: Callable[[], Awaitable[None]], may_exit: bool) -> None:
    """The first signal lets an update finish and saves a checkpoint. The second saves nothing.

    With `may_exit` the second ends the process at once; else it raises. The earlier handlers come back either way.
    """
    task: asyncio.Task[None] | None = None
    signals = 0

    def ask_to_stop() -> None:
        run.stopper.ask()
        run.summarise()  # now, since `ray job stop` allows three seconds
        run.console.say("stopping; press Ctrl-C again to stop without saving")

    def on_signal(*_: object) -> None:
        nonlocal signals
        signals += 1
        if signals > 1 and may_exit:
            os._exit(1)  # as safe as a kill: saves are atomic, and the cluster or the janitor cleans up
        if task is None or task.done() or signals > 2:
            raise KeyboardInterrupt
        task.get_loop().call_soon_threadsafe(ask_to_stop if signals == 1 else task.cancel)

    async def noted() -> None:
        nonlocal task
        task = asyncio.current_task()
        await main()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        run_to_end(noted(), on_lasting_loop if run.config.cluster.local else asyncio.run)
    except asyncio.CancelledError:
        raise Interrupted("stopped on request") from None
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
