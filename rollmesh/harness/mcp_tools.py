"""The tools of an MCP server, through the protocol's own SDK."""

import asyncio
import base64
import json
import shlex
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

from pydantic import model_validator

from rollmesh.config.schema import Name
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.settings import EnvSettings
from rollmesh.harness.tools import BadCall
from rollmesh.types import Observation
from rollmesh.utils.redaction import describe, redact

_INVALID_PARAMS = -32602  # JSON-RPC's code, with which a server may refuse a tool's name or its arguments


class McpServer(EnvSettings):
    """A URL, or a command that speaks the protocol on its standard streams. Text alone stands for either."""

    url: Name | None = None
    """The address of an MCP server. Text alone may stand for this, or for a command with its arguments."""
    headers: dict[str, str] = {}  # noqa: RUF012
    """Sent with each request to `url`."""
    command: Name | None = None
    """A program that speaks MCP on its standard streams. Each episode starts its own."""
    args: list[str] = []  # noqa: RUF012
    """The command's arguments."""
    env: dict[str, str] = {}  # noqa: RUF012
    """Variables for the command."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("http://", "https://")):
            return {"url": value}
        words = shlex.split(value) if isinstance(value, str) else value
        return {"command": words[0], "args": words[1:]} if isinstance(words, list) and words else value

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        remote, local = bool(self.url or self.headers), bool(self.command or self.args or self.env)
        if remote == local or not (self.url or self.command):
            raise ValueError("give url, with any headers; or command, with any args and env")
        return self

    @property
    def title(self) -> str:
        return redact(f"the MCP server {self.url or shlex.join([self.command or '', *self.args])}")


@dataclass
class _McpTool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    connection: "Connection"

    async def __call__(self, arguments: dict[str, Any]) -> Observation:
        return await self.connection.call(self.name, arguments)


class Connection:
    """One episode's. The SDK must be entered and left by one task, so a task of its own holds it open."""

    def __init__(self, server: McpServer) -> None:
        if not find_spec("mcp"):
            raise InputError("mcp needs the protocol's SDK; install rollmesh's mcp extra")
        self._server = server
        self._client: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._holding = asyncio.create_task(self._hold())

    async def tools(self) -> list[_McpTool]:
        client = await self._unless_lost(asyncio.shield(self._client))
        tools, cursor = [], None
        while True:
            page = await self._unless_lost(client.list_tools(cursor=cursor))
            tools += [_McpTool(tool.name, tool.description or "", tool.input_schema, self) for tool in page.tools]
            if not (cursor := page.next_cursor):
                return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        try:
            result = await self._unless_lost(self._client.result().call_tool(name, arguments))
        except EnvFault as fault:
            if getattr(fault.__cause__, "code", None) == _INVALID_PARAMS:
                raise BadCall(str(fault.__cause__)) from None
            raise
        texts = [_text(part) for part in result.content if part.type != "image"]
        images = tuple(base64.b64decode(part.data) for part in result.content if part.type == "image")
        if not result.content and result.structured_content is not None:
            texts = [json.dumps(result.structured_content, ensure_ascii=False)]
        if result.is_error:
            raise BadCall("\n".join(texts))
        return Observation("\n".join(texts), images)

    async def close(self) -> None:
        self._closing.set()
        if not self._client.done():
            self._holding.cancel()
        await asyncio.gather(self._holding, return_exceptions=True)

    async def _hold(self) -> None:
        async with _connected(self._server) as client:
            self._client.set_result(client)
            await self._closing.wait()

    async def _unless_lost(self, work: Any) -> Any:
        working = asyncio.ensure_future(work)
        try:
            await asyncio.wait([working, self._holding], return_when=asyncio.FIRST_COMPLETED)
            return (working if working.done() else self._holding).result()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise EnvFault(f"{self._server.title} failed: {describe(cause)}") from cause
        finally:
            working.cancel()


@asynccontextmanager
async def _connected(server: McpServer) -> AsyncIterator[Any]:
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as stack:
        if server.url:
            # The task's timeouts cut a call short.
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=server.headers, timeout=None))
            transport = streamable_http_client(server.url, http_client=http)
        else:
            process = StdioServerParameters(command=server.command, args=server.args, env=server.env)
            transport = stdio_client(process, errlog=sys.__stderr__)  # a notebook's own stream is no file
        yield await stack.enter_async_context(Client(transport))


def _text(part: Any) -> str:
    return (
        getattr(part, "text", None)
        or getattr(getattr(part, "resource", None), "text", None)
        or ("" if part.type == "text" else f"({part.type}, which cannot be shown)")
    )
