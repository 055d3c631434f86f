"""One session of an OpenEnv server, which lasts as long as its WebSocket. Its HTTP routes keep no state."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import httpx
from pydantic import BaseModel, Field, ValidationError
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.frames import CloseCode

from rollmesh.errors import EnvFault
from rollmesh.utils.redaction import describe
from rollmesh.web.addresses import is_loopback, name_of

_GOODBYE_SECONDS = 10


class StepReply(BaseModel):
    observation: dict[str, Any]
    reward: Annotated[float, Field(allow_inf_nan=False)] | None = None
    done: bool = False
    metadata: dict[str, Any] | None = None


class _Message(BaseModel):
    type: Literal["observation", "error"]
    data: dict[str, Any]


class ServerError(Exception):
    """The server answered with an error message, which is `data`."""

    def __init__(self, text: str, data: Mapping[str, Any]) -> None:
        super().__init__(text)
        self.data = data
        self.code = self.data.get("code")


class Socket:
    def __init__(self, name: str, connection: ClientConnection, max_bytes: int) -> None:
        self.name, self._connection, self._max_bytes = name, connection, max_bytes
        self._waiting = False

    @classmethod
    async def open(cls, address: str, max_bytes: int) -> Self:
        url = httpx.URL(address)
        try:
            # The task's timeouts are the deadlines. Pings would end a session whose server is only busy.
            connection = await connect(
                f"ws{address.removeprefix('http').rstrip('/')}/ws",
                proxy=None if is_loopback(url) else True,
                open_timeout=None,
                ping_interval=None,
                max_size=max_bytes,
            )
        except (OSError, EOFError, WebSocketException) as error:
            raise EnvFault(f"cannot open a WebSocket to {name_of(url)}: {describe(error)}") from None
        return cls(name_of(url), connection, max_bytes)

    async def ask(self, kind: str, data: Mapping[str, Any]) -> StepReply:
        self._waiting = True
        with suppress(ConnectionClosed):  # a server that turns us away says why, and hangs up without listening
            await self._connection.send(json.dumps({"type": kind, "data": data}))
        try:
            text = await self._connection.recv()
        except ConnectionClosed as error:
            if error.sent and error.sent.code == CloseCode.MESSAGE_TOO_BIG and not error.rcvd_then_sent:
                problem = f"answered {kind} with more than max_response_bytes ({self._max_bytes})"
            else:
                problem = f"hung up during {kind}: {error}"
            raise EnvFault(f"{self.name} {problem}") from None
        self._waiting = False
        try:
            message = _Message.model_validate_json(text)
            if message.type == "observation":
                return StepReply.model_validate(message.data)
        except ValidationError:
            raise EnvFault(f"{self.name} answered {kind} with no observation: {text[:200]!r}") from None
        error_text = f"{message.data.get('code')}: {message.data.get('message')}"
        raise ServerError(f"{self.name} answered {kind} with {error_text:.300}", message.data)

    async def close(self) -> None:
        """The server hangs up once it has freed the place, so the next episode finds it free."""
        try:
            if not self._waiting:
                with suppress(ConnectionClosed, TimeoutError):
                    async with asyncio.timeout(_GOODBYE_SECONDS):
                        await self._connection.send(json.dumps({"type": "close"}))
                        await self._connection.wait_closed()
        finally:
            self._connection.transport.abort()
