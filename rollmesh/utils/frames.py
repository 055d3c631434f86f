"""Python objects over a socket, between two of rollmesh's own processes on one host."""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

_LENGTH_BYTES = 8


def write_frame(writer: asyncio.StreamWriter, value: Any) -> None:
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    writer.write(len(content).to_bytes(_LENGTH_BYTES) + content)


async def read_frames(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    """Until the other side has gone."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield pickle.loads(await reader.readexactly(length))
