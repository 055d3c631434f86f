"""Python objects over a socket, between two of rollmesh's own processes on one host."""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

_LENGTH_BYTES = 8


def write_frame(writer: asyncio.StreamWriter, value: Any) -> None:
    writer.write(_frame(value))


class FrameBuffer:
    """Writes the frames of one pass of the event loop together, in order."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._frames: list[bytes] = []

    def add(self, value: Any) -> None:
        if not self._frames:
            asyncio.get_running_loop().call_soon(self.flush)
        self._frames.append(_frame(value))

    def flush(self) -> None:
        self._writer.write(b"".join(self._frames))
        self._frames.clear()


async def read_frames(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    """Until the other side has gone."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield pickle.loads(await reader.readexactly(length))


def _frame(value: Any) -> bytes:
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return len(content).to_bytes(_LENGTH_BYTES) + content
