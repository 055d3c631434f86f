"""What every HTTP server of ours shares: where it listens, whom it admits, and how it runs."""

import asyncio
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp

from rollmesh.errors import InputError
from rollmesh.web.uvicorn_compat import EmbeddedServer

_SHUTDOWN_SECONDS = 2


class Refusal(Exception):
    """An error for the client: an HTTP status, a word to act on, and a sentence to read."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.code = status, code


@dataclass(frozen=True)
class Access:
    """Where a server listens, the bearer token that it asks for, and what its messages call that token."""

    host: str = "127.0.0.1"
    token: str = field(default="", repr=False)
    variable: str = "token"

    @classmethod
    def at(cls, host: str, variable: str, exposes: str) -> "Access":
        """Takes the token out of this process's variables, which Ray and every environment would get.

        `exposes` says what other hosts could do there, such as "read your runs".
        """
        token = os.environ.pop(variable, "").strip()
        host = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
        if token and not re.fullmatch(r"[!-~]{16,}", token):
            raise InputError(f"{variable} should be 16 or more ASCII characters, without spaces")
        if not (token or is_loopback(host)):
            raise InputError(
                f"--host {host} lets other hosts {exposes}, so it needs a token: "
                f"export {variable}=$(openssl rand -hex 32)"
            )
        return cls(host, token, variable)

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
        """For an API, which programs call and web pages do not."""
        self.check_host(headers)
        if is_loopback(self.host) and "origin" in headers:
            raise Refusal(403, "forbidden", "requests from web pages are refused")
        if not self.accepts(bearer_token(headers)):
            raise Refusal(401, "unauthorized", f"send 'Authorization: Bearer' and the server's {self.variable}")

    def check_host(self, headers: Headers) -> None:
        """A web page can reach loopback. It cannot hide its Origin, nor a name of its own that it has rebound."""
        name = re.sub(r":\d*$", "", headers.get("host", "")).strip("[]").lower()
        if is_loopback(self.host) and not (name == "localhost" or is_loopback(name)):
            raise Refusal(403, "forbidden", "the Host header should be localhost or a loopback address")

    def accepts(self, token: str) -> bool:
        return not self.token or secrets.compare_digest(token.encode(), self.token.encode())


def bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket) -> AsyncIterator[asyncio.Task[None]]:
    """Serves for the length of the block. The task ends before that only if the server fails."""
    config = uvicorn.Config(
        app,
        http="h11",  # unlike httptools, it bounds the size of a request's headers
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,  # its lines would hold session ids
        timeout_keep_alive=60,  # longer than clients keep an idle connection, so that none is closed as they send
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = EmbeddedServer(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield running
    finally:
        server.stop()
        await running
