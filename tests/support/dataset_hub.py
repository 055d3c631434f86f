"""As much of the Hugging Face hub as its client needs to download a data set's files."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def dataset_hub(repos):
    """`repos` maps a name to its files' bytes. Gives the address, and the list of the paths that were asked for."""
    asked = []

    def answer(path):
        match path.strip("/").split("/"):
            case ["api", "datasets", owner, name, *rest] if files := repos.get(f"{owner}/{name}"):
                if rest[:1] != ["tree"]:
                    return json.dumps({"id": f"{owner}/{name}", "sha": COMMIT}).encode()
                tree = [{"type": "file", "path": at, "size": len(data), "oid": _id(data)} for at, data in files.items()]
                return json.dumps(tree).encode()
            case ["datasets", owner, name, "resolve", _, *file]:
                return repos.get(f"{owner}/{name}", {}).get("/".join(file))

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(unquote(urlsplit(self.path).path))
            body = answer(asked[-1])
            self.send_response(404 if body is None else 200)
            found = {"X-Error-Code": "RepoNotFound"} if body is None else {"ETag": _id(body), "X-Repo-Commit": COMMIT}
            for name, value in {**found, "Content-Length": len(body or b"")}.items():
                self.send_header(name, str(value))
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def _id(data):
    return hashlib.sha1(data).hexdigest()
