"""Who may reach a JSON API, and with how much. All of it is decided before a request is parsed."""

import asyncio
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollmesh.web.server import Access, Refusal

BODY_SECONDS = 30
_LINGER_SECONDS = 1


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # escaped, since an environment's text need not be valid UTF-8


class AuthAndSizeMiddleware:
    """ASGI middleware. It reads the whole body first, so that the limits hold on every route."""

    def __init__(
        self, app: ASGIApp, access: Access, max_bytes: int, problem: Callable[[Refusal, Mapping[str, str]], Response]
    ) -> None:
        self._app, self._access, self._max_bytes, self._problem = app, access, max_bytes, problem

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, body = Headers(scope=scope), _Body(receive)
        try:
            self._access.admit(headers)
            await body.read(int(headers.get("content-length", 0)), self._max_bytes)
            if body.content and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
                raise Refusal(415, "not_json", "send 'Content-Type: application/json'")
        except Refusal as refusal:
            extra = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {}
            response = self._problem(refusal, {"Connection": "close", **extra})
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

    async def read(self, declared: int, limit: int) -> None:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while self._more and max(declared, len(self.content)) <= limit:
                    self.content += await self._next()
        except TimeoutError:
            raise Refusal(408, "too_slow", f"the request did not arrive within {BODY_SECONDS:g} s") from None
        if max(declared, len(self.content)) > limit:
            raise Refusal(413, "too_large", f"a request may hold {limit} bytes at most")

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
