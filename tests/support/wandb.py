"""Reading W&B's offline runs back, and a stand-in for its service on loopback."""

import json
import re
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_BLOCK, _HEADER, _FULL, _LAST = 32768, 7, 1, 4


def private(home):
    """Variables with which W&B touches nothing of this user's."""
    folders = {f"WANDB_{name}_DIR": str(home / name.lower()) for name in ("CONFIG", "CACHE", "DATA", "ARTIFACT")}
    return folders | {"NETRC": str(home / "netrc"), "WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:9"}


def records(folder):
    """Of each offline run beneath the folder, oldest first. A file is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.rglob("*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, at, pieces = path.read_bytes(), _HEADER, b""
        while at + _HEADER <= len(data):
            _, length, kind = struct.unpack_from("<IHB", data, at)
            pieces, at = pieces + data[at + _HEADER : at + _HEADER + length], at + _HEADER + length
            if kind in (_FULL, _LAST) and at <= len(data):  # a kill may have cut the last one short
                yield Record.FromString(pieces)
                pieces = b""
            if (left := -at % _BLOCK) < _HEADER:
                at += left


def history(folder):
    items = (record.history.item for record in records(folder) if record.HasField("history"))
    return [{one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in row} for row in items]


def latest(logged):
    """Rows as in metrics.jsonl, where the last value of each step's figure counts."""
    rows = {}
    for one in logged:
        figures = {key: value for key, value in one.items() if not re.match("_|attempt|episodes/|spent/", key)}
        rows.setdefault(one["step"], {}).update(figures)
    return [rows[step] for step in sorted(rows)]


class Service(ThreadingHTTPServer):
    """It keeps one run. While `answering` is clear, requests hang; otherwise they get `status`."""

    daemon_threads, status = True, 200

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history, self.summary, self.received, self.ids = [], {}, [], set()
        self.answering = threading.Event()
        self.answering.set()

    @contextmanager
    def serving(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        with self:
            yield self
            self.shutdown()

    def handle_error(self, *_):
        """A client that was killed."""

    def answer(self, path, body):
        if path.endswith("/file_stream"):
            files = {name: list(map(json.loads, one["content"])) for name, one in body.get("files", {}).items()}
            self.history += files.get("wandb-history.jsonl", [])
            self.summary = files.get("wandb-summary.json", [self.summary])[-1]
            return {"exitcode": None, "limits": {}}
        query, given = body.get("query", ""), body.get("variables") or {}
        project = {"id": "p", "name": given.get("project") or "rollmesh", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in query:
            self.ids.add(given["name"])
            bucket = {"id": "b", "name": given["name"], "displayName": "run", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
            return {"data": {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}}
        if "RunResumeStatus" in query:
            tail = json.dumps([json.dumps(row) for row in self.history[-1:]])
            bucket = {"id": "b", "summaryMetrics": json.dumps(self.summary), "historyTail": tail, "config": "{}"}
            bucket |= {"historyLineCount": len(self.history), "eventsLineCount": 0, "logLineCount": 0}
            bucket |= {"eventsTail": "[]", "wandbConfig": '{"t": 1}'}
            return {"data": {"model": {**project, "bucket": bucket if self.history else None}}}
        viewer = {"id": "v", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}
        return {"data": {"viewer": viewer} if "viewer" in query else {}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append((self.path, body))
        if not self.server.answering.is_set():
            self.server.answering.wait(60)
            return
        reply = json.dumps(self.server.answer(self.path, json.loads(body)) if self.command == "POST" else {}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
