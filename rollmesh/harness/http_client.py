"""What the clients of environment servers share: their addresses, JSON over HTTP, and limits on size."""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Any

import httpx
from pydantic import AfterValidator, BeforeValidator, Field

from rollmesh.config.schema import Count
from rollmesh.errors import EnvFault
from rollmesh.harness.settings import EnvSettings
from rollmesh.web.addresses import name_of, parse_url
from rollmesh.web.client import Server

MAX_REPLY_CHARACTERS = 2**16
"""Of the model's reply. A longer one is an invalid action."""
TOO_LONG = f"Your reply is longer than {MAX_REPLY_CHARACTERS} characters."
LOOK_SECONDS = 10
"""For a request that only asks whether a server is there."""
_NO_HURRY = 24 * 3600  # the task's timeouts cut a request short


class Refusal(EnvFault):
    """The server did answer, but with an error or with nonsense."""


def _listed(value: Any) -> Any:
    return re.findall(r"[^\s,]+", value) if isinstance(value, str) else value


def _distinct(addresses: list[str]) -> list[str]:
    return list({name_of(url): str(url) for url in map(parse_url, addresses)}.values())


class ServerSettings(EnvSettings):
    url: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1), AfterValidator(_distinct)]
    """An address, a list, or several with commas between them. Loopback addresses bypass `HTTP_PROXY`."""
    max_response_bytes: Count = 2**24
    """A larger answer is a fault."""


class JsonServer(Server):
    def __init__(self, url: str, max_bytes: int) -> None:
        super().__init__(httpx.URL(url), _NO_HURRY)
        self._max_bytes = max_bytes
        self._client.headers["Accept-Encoding"] = "identity"
        self._client.event_hooks["response"].append(self._cap)

    async def ask(self, method: str, path: str, body: Any = None, timeout: float | None = None) -> Any:
        response = await self.request(method, path, body, timeout)
        if response.status_code != httpx.codes.OK:
            raise Refusal(str(self.fault(response)))
        try:
            value = response.json()
        except (ValueError, RecursionError):
            raise Refusal(f"{self.name} answered {method} {path} with no JSON: {response.text!r:.200}") from None
        if isinstance(value, dict) and value.get("error") is not None:
            raise Refusal(str(self.fault(response)))
        return value

    async def _cap(self, response: httpx.Response) -> None:
        answered = f"{self.name} answered {response.request.url.path} with"
        if response.headers.get("Content-Encoding", "identity") != "identity":  # it could unpack to any size
            raise Refusal(f"{answered} compressed data, which was not asked for")
        assert isinstance(response.stream, httpx.AsyncByteStream)
        problem = f"{answered} more than max_response_bytes ({self._max_bytes})"
        response.stream = _Capped(response.stream, self._max_bytes, problem)


class _Capped(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, limit: int, problem: str) -> None:
        self._stream, self._left, self._problem = stream, limit, problem

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._left -= len(chunk)
            if self._left < 0:
                raise Refusal(self._problem)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
