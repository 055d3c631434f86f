"""A run's own viewer. It lives in the EnvProxy's replica, which is on the node that has the run folder.

Serve's HTTP proxy is one for a whole cluster, so each run has a port of its own instead, on loopback.
"""

import asyncio
import logging
import selectors
import socket
import threading
from contextlib import suppress
from pathlib import Path

from rollmesh.errors import InputError
from rollmesh.web import Access, serving, url_of

log = logging.getLogger(__name__)
_NOTE = "viewer.url"


def mount(logs: Path) -> None:
    """Serve the run whose log folder this is. Nothing that goes wrong with the viewer is the run's concern."""
    try:
        listener = _listen(address(logs))
        threading.Thread(target=_serve, args=(logs.parent, listener), name="viewer", daemon=True).start()
        (logs / _NOTE).write_text(f"{url_of(listener)}\n")
    except Exception:
        log.warning("the viewer did not start", exc_info=True)
        with suppress(OSError):
            (logs / _NOTE).unlink()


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


def _serve(folder: Path, listener: socket.socket) -> None:
    async def main() -> None:
        from rollmesh.viewer.app import make_app
        from rollmesh.viewer.files import Folder
        from rollmesh.viewer.shelf import Shelf

        async with serving(make_app(Shelf([Folder(folder)]), Access()), listener) as server:
            await server

    try:
        with listener:
            with (
                selectors.DefaultSelector() as selector
            ):  # a run that nobody looks at does not even pay for the imports
                selector.register(listener, selectors.EVENT_READ)
                selector.select()
            asyncio.run(main())
    except Exception:
        log.warning("the viewer has failed", exc_info=True)
