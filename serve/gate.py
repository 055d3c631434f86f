"""Who may reach the HTTP API, and with how much. All of it is decided before a request is parsed."""

import asyncio
import ipaddress
import json
import os
import re
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollmesh.errors import InputError
from rollmesh.serve.seats import Refusal

TOKEN_VARIABLE = "ROLLMESH_PROXY_TOKEN"
MAX_BODY_BYTES = 2**20
BODY_SECONDS = 30
_LINGER_SECONDS = 1


@dataclass(frozen=True)
class Access:
    """Where the server listens, and the bearer token that it asks for."""

    host: str = "127.0.0.1"
    token: str = field(default="", repr=False)

    @classmethod
    def at(cls, host: str) -> "Access":
        """Takes the token out of this process's variables, which Ray and every environment would get."""
        token = os.environ.pop(TOKEN_VARIABLE, "").strip()
        host = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
        if token and not re.fullmatch(r"[!-~]{16,}", token):
            raise InputError(f"{TOKEN_VARIABLE} should be 16 or more ASCII characters, without spaces")
        if not (token or _is_loopback(host)):
            raise InputError(
                f"--host {host} lets other hosts drive your environments, so it needs a token: "
                f"export {TOKEN_VARIABLE}=$(openssl rand -hex 32)"
            )
        return cls(host, token)

    def listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, port), family=family)
        except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
            why = str(error).partition(" (while attempting")[0]
            raise InputError(f"cannot listen on {self.host}:{port} ({why}); give another --port or --host") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each body waits 40 ms behind its headers
        return listener

    def admit(self, headers: Headers) -> None:
        if _is_loopback(self.host):
            # A web page can reach loopback. It cannot hide its Origin, nor a name of its own that it has rebound.
            name = re.sub(r":\d*$", "", headers.get("host", "")).strip("[]").lower()
            if not (name == "localhost" or _is_loopback(name)):
                raise Refusal(403, "forbidden", "the Host header should be localhost or a loopback address")
            if "origin" in headers:
                raise Refusal(403, "forbidden", "requests from web pages are refused")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        right = scheme.lower() == "bearer" and secrets.compare_digest(token.strip().encode(), self.token.encode())
        if self.token and not right:
            raise Refusal(401, "unauthorized", f"send 'Authorization: Bearer' and the server's {TOKEN_VARIABLE}")


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # escaped, since an environment's text need not be valid UTF-8


def problem(refusal: Refusal, headers: Mapping[str, str] | None = None) -> Json:
    return Json({"error": refusal.code, "detail": str(refusal)}, refusal.status, headers)


class Gate:
    """ASGI middleware. It reads the whole body first, so that the limits hold on every route."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, body = Headers(scope=scope), _Body(receive)
        try:
            self._access.admit(headers)
            await body.read(int(headers.get("content-length", 0)))
            if body.content and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
                raise Refusal(415, "not_json", "send 'Content-Type: application/json'")
        except Refusal as refusal:
            extra = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {}
            response = problem(refusal, {"Connection": "close", **extra})
            await send({"type": "http.response.start", "status": refusal.status, "headers": response.raw_headers})
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            await body.discard()
            await send({"type": "http.response.body"})
        else:
            if not body.abandoned:
                await self._app(scope, body.replay, send)


class _Body:
    def __init__(self, receive: Receive) -> None:
        self.content, self.abandoned = bytearray(), False
        self._receive, self._more, self._replayed = receive, True, False

    async def read(self, declared: int) -> None:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while self._more and max(declared, len(self.content)) <= MAX_BODY_BYTES:
                    self.content += await self._next()
        except TimeoutError:
            raise Refusal(408, "too_slow", f"the request did not arrive within {BODY_SECONDS:g} s") from None
        if max(declared, len(self.content)) > MAX_BODY_BYTES:
            raise Refusal(413, "too_large", f"a request may hold {MAX_BODY_BYTES} bytes at most")

    async def discard(self) -> None:
        """Closing on a client that is still sending would show it a broken pipe in place of the answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self._more:
                    await self._next()

    async def replay(self) -> Message:
        if self._replayed:
            return await self._receive()
        self._replayed = True
        return {"type": "http.request", "body": bytes(self.content)}

    async def _next(self) -> bytes:
        message = await self._receive()
        self._more, self.abandoned = message.get("more_body", False), message["type"] == "http.disconnect"
        return message.get("body", b"")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
