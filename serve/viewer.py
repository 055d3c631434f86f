"""A run's own viewer. It lives on the node that has the run folder: in the EnvProxy's replica, or a local run.

Serve's HTTP proxy is one for a whole cluster, so each run has a port of its own instead, on loopback.
"""

import asyncio
import logging
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rollmesh.errors import InputError
from rollmesh.web.server import Access, serving, url_of

log = logging.getLogger(__name__)
_NOTE = "viewer.url"


def mount(logs: Path) -> Callable[[], None]:
    """Serve the run whose log folder this is, until the result is called. No trouble of the viewer's is the run's."""
    ours, theirs = socket.socketpair()
    try:
        listener = _listen(address(logs))
        threading.Thread(target=_serve, args=(logs.parent, listener, ours, theirs), name="viewer", daemon=True).start()
        (logs / _NOTE).write_text(f"{url_of(listener)}\n")
    except Exception:
        log.warning("the viewer did not start", exc_info=True)
        with suppress(OSError):
            (logs / _NOTE).unlink()
    return ours.close


def address(logs: Path) -> str | None:
    """Where it was last mounted."""
    try:
        return (logs / _NOTE).read_text().strip()
    except (OSError, ValueError):
        return None


def _listen(last: str | None) -> socket.socket:
    """On the last port if that is free, so that an open page outlives a restart or a resume."""
    try:
        return Access().listen(int((last or "").rpartition(":")[2]))
    except (InputError, ValueError, OverflowError):
        return Access().listen(0)


def _serve(folder: Path, listener: socket.socket, _held: socket.socket, ending: socket.socket) -> None:
    """`ending` can be read from once its other end is closed, which is `_held` here so that it is not by accident."""

    async def main() -> None:
        from rollmesh.viewer.app import make_app
        from rollmesh.viewer.files import Folder
        from rollmesh.viewer.run_index import RunIndex

        async with serving(make_app(RunIndex([Folder(folder)]), Access()), listener):
            ending.setblocking(False)
            await asyncio.get_running_loop().sock_recv(ending, 1)

    try:
        with listener, ending, selectors.DefaultSelector() as selector:
            for owned in (listener, ending):
                selector.register(owned, selectors.EVENT_READ)
            if ending not in [key.fileobj for key, _ in selector.select()]:  # unless looked at, it imports nothing
                asyncio.run(main())
    except Exception:
        log.warning("the viewer has failed", exc_info=True)
