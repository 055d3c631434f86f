"""An OpenAI-compatible server on loopback, which answers as a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **message):
    return 200, {
        "choices": [{"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}]
    }


def failure(status, message, **headers):
    return status, {"error": {"message": message, "code": status}}, headers


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listed = self.path == "/v1/models" and self.server.models
        self.reply(*((200, {"data": [{"id": name} for name in listed]}) if listed else failure(404, "not found")))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        given = self.headers.get("Authorization")
        if self.path != "/v1/chat/completions":
            self.reply(*failure(404, "not found"))
        elif given != (self.server.key and f"Bearer {self.server.key}"):
            self.reply(*failure(401, f"Incorrect API key provided: {given}"))
        else:
            self.reply(*self.server.answer(body))

    def reply(self, status, body, headers=None):
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def chat_server(answer=lambda body: completion("go"), key=None):
    """Its `answer` and `models` may be replaced, and `requests` holds each body."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.models, server.key, server.requests = answer, ("only",), key, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
