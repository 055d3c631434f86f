"""HTTP on loopback, and the log of requests."""

import errno
import json
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, TextIO
from urllib.parse import parse_qsl, unquote, urlsplit

from rollmesh.errors import InputError

HOST = "127.0.0.1"
MAX_BODY = 16 * 2**20

Reply = tuple[int, dict[str, Any] | str | bytes]  # a status, with JSON, text or a file


@dataclass(frozen=True)
class WireRequest:
    method: str
    path: str
    query: dict[str, str]
    body: bytes

    @property
    def json(self) -> dict[str, Any]:
        """Empty, unless the body is a JSON object."""
        try:
            value = json.loads(self.body)
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}


class Log:
    """One JSON line for each request, written before its reply is."""

    def __init__(self, file: TextIO | None) -> None:
        self._file, self._lock = file, threading.Lock()

    def write(self, **fields: Any) -> None:
        if self._file:
            with self._lock:
                self._file.write(json.dumps(fields) + "\n")
                self._file.flush()


class Port(ThreadingTCPServer):
    """Listens from the start, so that a busy port is found early, and answers once it is opened."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    answer: Callable[[WireRequest], Reply]

    def __init__(self, name: str, number: int, option: str, log: Log) -> None:
        self.name, self.log = name, log
        try:
            super().__init__((HOST, number), _Handler)
        except OSError as error:
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
            raise InputError(f"port {number} {cause}; choose another with {option}, or 0 for any free one") from None
        self.url = f"http://{HOST}:{self.server_address[1]}"

    def open(self, answer: Callable[[WireRequest], Reply]) -> None:
        self.answer = answer
        threading.Thread(target=self.serve_forever, args=[None], daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # clients may leave at any time
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # or a reply's body waits 40 ms behind its headers
    server: Port

    def _respond(self) -> None:
        start, url = time.time(), urlsplit(self.path)
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not length.isdecimal() or int(length) > MAX_BODY:
            self.send_error(400, f"a request needs a Content-Length of at most {MAX_BODY}")
            return
        request = WireRequest(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.rfile.read(int(length)))
        if len(request.body) < int(length):  # its sender died
            self.close_connection = True
            return
        status, content = self.server.answer(request)
        self.server.log.write(
            start=start,
            end=time.time(),
            server=self.server.name,
            client=self.client_address[1],
            method=request.method,
            path=request.path,
            json=request.json or None,
            status=status,
        )
        kind, body = _encode(content)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", "sandbox")  # replies that echo a request are labelled as HTML
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = _respond

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _encode(content: dict[str, Any] | str | bytes) -> tuple[str, bytes]:
    if isinstance(content, bytes):
        return "image/png" if content.startswith(b"\x89PNG") else "application/octet-stream", content
    if isinstance(content, str):
        return "text/html; charset=utf-8", content.encode(errors="replace")
    return "application/json", json.dumps(content).encode()
