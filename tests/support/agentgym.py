"""Loopback servers in AgentGym's dialects: one that replays recorded exchanges, and one that keeps instances."""

import itertools
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

RECORDED = Path(__file__).parents[1] / "envs/agentgym/recorded"
HANG_UP = object()


def dead_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        body = json.loads(data) if data else {key: int(value) for key, value in parse_qsl(query)} or None
        self.server.seen.append((path, body))
        if (answer := self.server.answer(path, body)) is HANG_UP:
            return
        status, body = answer if isinstance(answer, tuple) else (200, answer)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.seen, self.go_on = f"http://127.0.0.1:{self.server_port}", [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()

    def sent(self, path):
        return [body for seen, body in self.seen if seen == path]

    def handle_error(self, *_):
        """A client that has timed out is no longer listening."""

    def __exit__(self, *_):
        self.go_on.set()
        self.shutdown()
        self.server_close()


class Replay(_Server):
    """Expects the requests of the exchanges with these notes, in order. Any other gets a 418."""

    def __init__(self, name, *notes):
        super().__init__()
        exchanges = json.loads((RECORDED / f"agentgym_{name}.json").read_text())["exchanges"]
        self.exchanges = {one["note"]: one for one in exchanges}
        self.left = list(notes)

    def answer(self, path, body):
        exchange = self.exchanges[self.left.pop(0)]
        if (path, body) != (exchange["request"]["path"], exchange["request"]["json"]):
            return 418, f"expected {exchange['request']}"
        return exchange["response"]["status"], exchange["response"]["body"]


class Gym(_Server):
    """`open` maps each instance to its item. A path in `held` waits for `go_on`; one in `broken` gets that answer.

    webarena pays for `stop` with the item's number, searchqa for that answer, and sciworld gives the score that an
    action names.
    """

    def __init__(self, name):
        super().__init__()
        self.name, self.held, self.broken = name, set(), {}
        self.key = "id" if name in ("sciworld", "textcraft") else "env_idx"
        self.restart()

    def restart(self):
        self.open, self._ids = {}, itertools.count()

    def answer(self, path, body):
        if path in self.held:
            self.go_on.wait()
        if path in self.broken:
            return self.broken[path]
        if path == "/":
            return {"sciworld": "This is environment ScienceWorld."}.get(self.name, b"ok")
        if path == "/create":
            if self.name == "searchqa" and body != {"id": 0}:
                return 422, {"detail": []}
            self.open[instance := next(self._ids)] = None
            return instance if self.name == "searchqa" else {self.key: instance}
        if (instance := body[self.key]) not in self.open:
            return {"error": f"The id {instance} is not valid."}
        if path == "/close":
            del self.open[instance]
            return {"closed": "closed"} if self.name == "webarena" else True
        return getattr(self, self.name)(path, instance, body)

    def webarena(self, path, instance, body):
        tree = "[1] RootWebArea 'Shop'"
        if path == "/reset":
            self.open[instance] = body["idx"] + body["seed"]
            return {"observation": tree, "sites": ["shopping"], "object": f"Say {body['idx']}"}
        page = f"OBSERVATION:\n{tree}\nURL: /shop\nOBJECTIVE: Say {self.open[instance]}\nPREVIOUS ACTION: None"
        if path == "/observation":
            return page
        action = body["action"].split("```")[1].strip()
        answer = {"observation": page, "reward": 1.0, "terminated": False, "truncated": False}
        if action.startswith("stop"):
            return answer | {"reward": self.judge(instance, action), "terminated": True, "info": {"fail_error": ""}}
        if action == "click [404]":
            return answer | {"reward": 0.0, "info": {"fail_error": "no such element"}}
        if action.startswith(("click", "scroll")):
            return answer | {"info": {"fail_error": ""}}
        return answer | {"observation": f"Invalid action {action}", "reward": 0, "info": None}

    def judge(self, instance, action):
        return float(action == f"stop [{self.open[instance]}]")

    def sciworld(self, path, instance, body):
        if path == "/reset":
            self.open[instance] = body["data_idx"]
            return {"task_description": "Boil water.", "observation": "A kitchen.", "reward": 8, "score": 8}
        score = int(body["action"].split()[-1])
        return {"observation": "Done.", "reward": 0, "score": score, "done": abs(score) == 100}

    def searchqa(self, path, instance, body):
        if path == "/reset":
            self.open[instance] = body["id"]
            return f"Question: {body['id']}?"
        right = f"<answer>{self.open[instance]}</answer>" in body["action"]
        return {"observation": "Noted.", "reward": int(right), "done": right, "info": None}

    def textcraft(self, path, instance, body):
        return {"observation": "Goal: craft stick.", "reward": 0, "done": False}
