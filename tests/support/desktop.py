"""The real `rollmesh desktop`, on free ports."""

import io
import json
import re
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest
from PIL import Image

from tests.support.commands import Command

READY = re.compile(r"server_url=(\S+) evaluate_url=(\S+) display=(\S+)\n")


@dataclass(frozen=True)
class Desktop:
    server_url: str
    evaluate_url: str
    display: str
    log: Path
    command: Command
    http: httpx.Client

    @property
    def urls(self):
        """As the `waa` environment's config names them."""
        return {"server_url": self.server_url, "evaluate_url": self.evaluate_url}

    def requests(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def post(self, route, **body):
        return self.http.post(self.server_url + route, json=body)

    def set_up(self, task_id):
        task = self.http.get(f"{self.evaluate_url}/task/{task_id}").raise_for_status().json()
        self.post("/setup/close_all").raise_for_status()
        self.http.post(f"{self.evaluate_url}/setup", json={"config": task["config"]}).raise_for_status()
        return task

    def act(self, source):
        reply = self.post("/execute_windows", command=f"import pyautogui, pyperclip, time; {source}")
        assert reply.status_code == 200, reply.text

    def score(self, task):
        return self.http.post(f"{self.evaluate_url}/evaluate", json=task).raise_for_status().json()["score"]

    def screenshot(self):
        return self.http.get(f"{self.server_url}/screenshot").raise_for_status().content

    def picture(self):
        return Image.open(io.BytesIO(self.screenshot()))

    def widgets(self):
        """The centre of each widget, in pixels, by name."""
        tree = ElementTree.fromstring(self.http.get(f"{self.server_url}/accessibility").json()["AT"])
        return {
            one.get("name"): tuple(
                (int(one.get(near)) + int(one.get(far))) // 2 for near, far in (("left", "right"), ("top", "bottom"))
            )
            for one in tree.iterfind("window/*")
        }


@contextmanager
def practice_desktop(*options):
    """Skips the test where Xvfb is missing."""
    if not shutil.which("Xvfb"):
        pytest.skip("the practice desktop needs Xvfb (apt-get install xvfb)")
    with tempfile.TemporaryDirectory() as folder, httpx.Client(trust_env=False, timeout=60) as http:
        log = Path(folder) / "requests.jsonl"
        with Command("rollmesh", "desktop", "--port=0", "--evaluate-port=0", f"--log={log}", *options) as command:
            ready = command.wait_until(lambda: READY.search(command.output))
            try:
                yield Desktop(*ready.groups(), log, command, http)
            finally:
                command.process.terminate()  # so that Xvfb removes its socket
                command.process.wait(30)
