"""Loopback servers that give the answers recorded from the real WAA servers."""

import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from PIL import Image

RECORDED = Path(__file__).parents[1] / "envs/waa/recorded"
UUID = "04d9aeaf-7bed-4024-bedb-e10e6f00eb7f"
HANG_UP, HANG = object(), object()


class Replay(ThreadingHTTPServer):
    """A request gets its own recorded answer, else its route's, else `unknown`. `script` overrides a route."""

    def __init__(self, name, unknown):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.exchanges = {one["note"]: one for one in json.loads((RECORDED / name).read_text())["exchanges"]}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.unknown, self.closing = [], unknown, threading.Event()
        self._scripts = {}

    def script(self, path, *answers):
        """Each is an exchange's note, a JSON body, bytes, HANG or HANG_UP. The last repeats."""
        self._scripts[path] = list(answers)

    def sent(self, path):
        return [body for seen, body in self.seen if seen == path]

    def answer(self, method, path, body):
        self.seen.append((path, body))
        if script := self._scripts.get(path):
            answer = script.pop(0) if len(script) > 1 else script[0]
        else:
            requests = {note: one["request"] for note, one in self.exchanges.items()}
            notes = [note for note, one in requests.items() if (one["method"], one["path"]) == (method, path)]
            answer = next((note for note in notes if requests[note]["json"] == body), [*notes, self.unknown][0])
        if isinstance(answer, str):
            return self.exchanges[answer]["response"]
        return answer if answer in (HANG, HANG_UP) else {"status": 200, "body": answer}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answer(self.command, self.path, json.loads(data) if data else None)
        if answer is HANG:
            self.server.closing.wait()
        if answer in (HANG, HANG_UP):
            return
        body = answer["body"]
        if answer.get("content_type") == "image/png":
            Image.new("1", body["size"]).save(buffer := io.BytesIO(), "PNG")
            body = buffer.getvalue()
        body = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(answer["status"])
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def replaying(name, unknown):
    with Replay(name, unknown) as server:
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
