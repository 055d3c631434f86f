"""What rollmesh uses of uvicorn that it does not document: the main loop and the shutdown of its server."""

import asyncio
import socket
from contextlib import AbstractContextManager, nullcontext, suppress

import uvicorn


class EmbeddedServer(uvicorn.Server):
    """Leaves signals alone, and stops at once.

    uvicorn polls and sleeps its way to an exit, for 0.2 s that an episode's own server would add to every lease.
    """

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._woken = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = True
        self._woken.set()

    async def main_loop(self) -> None:
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), 1)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.connections or self.server_state.tasks:
            await super().shutdown(sockets)
        for server in self.servers:
            server.close()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # they are the command's, which has more to stop
