import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import ROOT

pytestmark = pytest.mark.slow

RECORDED = ROOT / "tests/envs/waa/recorded"
NEEDS_ANOTHER_MACHINE = {
    "nonzero exit",
    "task (values replaced by their types)",
    "passing request repeated with the desktop server stopped",
}
WORDED_DIFFERENTLY = {"screenshot", "screen size", "missing binary", "exception", "recovery", "malformed"}


@pytest.mark.parametrize(("name", "url"), [("waa_server", "server_url"), ("waa_evaluate_server", "evaluate_url")])
def test_it_answers_as_the_recorded_servers_did(desktop, name, url):
    for exchange in json.loads((RECORDED / f"{name}.json").read_text())["exchanges"]:
        note, request, expected = exchange["note"], exchange["request"], exchange["response"]
        if note in NEEDS_ANOTHER_MACHINE:
            continue
        address = desktop.urls[url] + request["path"]
        reply = desktop.http.request(request["method"], address, json=request["json"], data=request.get("form"))
        assert (reply.status_code, reply.headers["content-type"]) == (expected["status"], expected["content_type"]), (
            note
        )
        body = reply.json() if expected["content_type"] == "application/json" else reply.text
        if note not in WORDED_DIFFERENTLY:
            assert body == expected["body"], note
        elif note != "screenshot":
            assert body.keys() == expected["body"].keys(), note


@pytest.mark.parametrize(
    "source",
    [
        "open({path!r}, 'w')",
        "import os; os.mkdir({path!r})",
        "from os import mkdir",
        "pyautogui.write(open({path!r}, 'w').name)",
        "pyautogui.write(f'{{1}}')",
        "pyautogui.screenshot({path!r})",
        "pyautogui.machine.restore()",
        "pyautogui.click(*[1, 2])",
        "pyautogui.click = print",
        "while True: pass",
    ],
)
def test_other_python_is_refused_before_any_of_it_runs(desktop, tmp_path, source):
    task = desktop.set_up("match-colour-0")
    source = "import pyautogui\npyautogui.click(50, 460)\n" + source.format(path=str(tmp_path / "made"))
    for reply in (
        desktop.post("/execute_windows", command=source),
        desktop.post("/execute", command=["python", "-c", source]),
    ):
        assert reply.status_code == 500
        assert "does not run" in reply.json()["message"]
    assert desktop.score(task) == 0
    assert not list(tmp_path.iterdir())


def test_the_host_s_programs_and_files_are_out_of_reach(desktop, tmp_path):
    made, private = str(tmp_path / "made"), tmp_path / "private"
    private.write_text("private")
    for route in ("/execute", "/setup/execute", "/setup/launch"):
        for command in (["touch", made], f"echo hi > {made}", 7):
            assert desktop.post(route, command=command, shell=True).status_code == 500
    assert desktop.post("/execute", command=["cat", str(private)]).json()["returncode"] == 1
    assert desktop.post("/setup/recycle", path=str(private)).status_code == 400
    desktop.post("/setup/create_file", path=made, content="né")
    assert desktop.http.post(f"{desktop.server_url}/file", data={"file_path": made}).content == "né".encode()
    assert list(tmp_path.iterdir()) == [private]


def test_the_log_shows_requests_that_overlap(desktop):
    before = len(desktop.requests())
    with ThreadPoolExecutor() as pool:
        sleeping = pool.submit(desktop.act, "time.sleep(0.5)")
        while not sleeping.done():
            desktop.http.get(f"{desktop.evaluate_url}/probe")
            time.sleep(0.02)
    rows = desktop.requests()[before:]
    [slow] = [row for row in rows if row["server"] == "vm"]
    assert (slow["method"], slow["path"], slow["status"]) == ("POST", "/execute_windows", 200)
    assert "sleep" in slow["json"]["command"]
    assert any(slow["start"] < row["start"] <= row["end"] < slow["end"] for row in rows)
