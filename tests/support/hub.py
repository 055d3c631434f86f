"""As much of the Hugging Face hub as its client needs to make a repository and commit to it."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_token_for_tests"


class FakeHub(ThreadingHTTPServer):
    """`repos` maps a name to its `private` and its `files`. Weights travel by Git LFS."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.read_only = {}, {}, False

    @contextmanager
    def started(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield self
        finally:
            self.shutdown()
            self.server_close()

    def variables(self, home):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}

    def answer(self, path, body):
        match path.strip("/").split("/"):
            case ["api", "whoami-v2"]:
                return 200, {"name": "ada"}
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                status = 403 if self.read_only else 409 if name in self.repos else 200
                if status == 200:
                    self.repos[name] = {"private": asked.get("visibility") == "private", "files": {}}
                return status, {"url": f"{self.url}/{name}"}
            case ["api", "models", owner, name, *action] if f"{owner}/{name}" in self.repos:
                return 200, self._on_repo(f"{owner}/{name}", action[:1], body)
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                upload = [{**one, "actions": {"upload": {"href": f"{self.url}/lfs/{one['oid']}"}}} for one in objects]
                return 200, {"objects": upload}
            case ["lfs", oid]:
                self.blobs[oid] = body
                return 200, {}
        return 404, {"error": "Repository not found"}

    def _on_repo(self, name, action, body):
        files = self.repos[name]["files"]
        if action == ["tree"]:
            return [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
        if action == ["preupload"]:
            modes = {one["path"]: one["path"].endswith(".safetensors") for one in json.loads(body)["files"]}
            modes = {path: "lfs" if large else "regular" for path, large in modes.items()}
            return {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if action == ["commit"]:
            for line in map(json.loads, body.splitlines()):
                match line["key"], line["value"]:
                    case "file", file:
                        files[file["path"]] = base64.b64decode(file["content"])
                    case "lfsFile", file:
                        files[file["path"]] = self.blobs[file["oid"]]
                    case "deletedFile", file:
                        del files[file["path"]]
            return {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return {"id": name, "private": self.repos[name]["private"], "siblings": [{"rfilename": path} for path in files]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path).path
        known = path.startswith("/lfs/") or self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status, value = self.server.answer(path, body) if known else (401, {"error": "Invalid credentials"})
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
