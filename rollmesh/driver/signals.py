"""Runs the driver's event loop, and lets Ctrl-C and SIGTERM stop it."""

import asyncio
from collections.abc import Awaitable, Callable

from rollmesh.driver.run import Run
from rollmesh.errors import Interrupted
from rollmesh.utils.shutdown import STOPPING, StopHandler, on_lasting_loop, run_to_end


def run_until_stopped(run: Run, main: Callable[[], Awaitable[None]], may_exit: bool) -> None:
    """The first signal lets an update finish and saves a checkpoint. The second saves nothing.

    With `may_exit` the second ends the process at once; else it raises. The earlier handlers come back either way.
    """
    task: asyncio.Task[None] | None = None

    def ask_to_stop() -> None:
        run.stopper.ask()
        run.summarise()  # now, since `ray job stop` allows three seconds
        run.console.say(STOPPING)

    def cancel() -> None:
        assert task
        task.cancel()

    def on_loop(action: Callable[[], None]) -> None:
        if task is None or task.done() or handler.received > 2:  # a third signal: the loop may be blocked
            raise KeyboardInterrupt
        task.get_loop().call_soon_threadsafe(action)

    async def noted() -> None:
        nonlocal task
        task = asyncio.current_task()
        await main()

    handler: StopHandler = StopHandler(lambda: on_loop(ask_to_stop), None if may_exit else lambda: on_loop(cancel))
    with handler.installed():
        try:
            run_loop = on_lasting_loop if run.config.cluster.local else run_to_end
            run_loop(noted())
        except asyncio.CancelledError:
            raise Interrupted("stopped on request") from None
