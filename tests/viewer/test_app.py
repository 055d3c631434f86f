"""The viewer's routes, on made-up run folders."""

import base64
import html
import json
import os
import re
import shutil

import pytest
from starlette.testclient import TestClient
from tokenizers import Tokenizer

from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.jobs.cli.view import view
from rollmesh.models.info import stand_in_model
from rollmesh.viewer import pages, search
from rollmesh.viewer.app import TOKEN_VARIABLE, make_app
from rollmesh.viewer.run_index import RunIndex
from rollmesh.web.server import Access
from tests.support.components import MARKUP, PICTURES, few_shot_run
from tests.support.viewing import SCRIPT, made_up_run, rewrite

ROUTES = [page.__name__ for page in pages.OF_A_RUN] + ["runs", "compare", "curves", "pulse"]
TOKEN = "0123456789abcdef"


@pytest.fixture
def run(tmp_path):
    return made_up_run(tmp_path / "runs" / "a")


def client(*folders, access=None):
    return TestClient(make_app(RunIndex.of(list(map(str, folders))), access or Access()), base_url="http://localhost")


@pytest.fixture
def get(run):
    own = client(run.parent)
    return lambda route, **params: own.get(f"/{route}", params={"run": "runs/a", **params})


def listed(response):
    return [(int(step), int(line)) for step, line in re.findall(r"train (\d+) <small>#(\d+)", response.text)]


def text_of(response):
    assert response.status_code == 200
    return " ".join(html.unescape(re.sub("<[^>]*>", "", response.text)).split())


def test_runs_trials_and_evaluations_are_found_and_named_apart(run, tmp_path):
    for path in run / "evals" / "1", run.parent / "search" / "trial-000", tmp_path / "other" / "a":
        made_up_run(path)
    trials = {"trial-000": {"point": {"optim.lr": "0.1"}, "status": "stopped early"}}
    (run.parent / "search" / "sweep.json").write_text(json.dumps({"format": 1, "trials": trials}))
    found = RunIndex.of([str(run.parent), str(run), str(tmp_path / "other" / "a")]).runs()
    assert [one.name for one in found] == ["other/a", "runs/a", "runs/a/evals/1", "runs/search/trial-000"]
    assert (found[-1].sweep, found[-1].point, found[-1].status) == ("runs/search", "optim.lr=0.1", "stopped early")
    assert client(tmp_path / "other" / "a").get("/").url.path == "/overview"


def test_a_run_that_starts_later_appears_and_one_that_is_redone_is_read_again(run, get):
    assert get("overview", run="runs/b").status_code == 404
    made_up_run(run.parent / "b")
    assert get("overview", run="runs/b").status_code == 200
    before = get("pulse").text
    assert not listed(get("episodes", low=5))
    rewrite(run / "episodes/train-000001.jsonl", 3, reward=5.5)
    (run / "episodes/train-000002.jsonl").unlink()
    assert listed(get("episodes", low=5)) == [(1, 3)] and get("pulse").text != before


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"success": False}, [(2, 4), (2, 8), (1, 4), (1, 8)]),
        ({"trouble": "invalid", "order": "oldest", "item": 1}, [(1, 8), (2, 8)]),
        ({"text": "süden", "first": 2, "stop": "done", "task": "walk", "machine": ""}, [(2, 4), (2, 8)]),
        ({"text": "ICH GEHE", "last": 1}, [(1, 4), (1, 8)]),
        ({"high": 0, "item": 0}, [(2, 4), (1, 4)]),
        ({"machine": "vm-b"}, [(1, 2)]),
        ({"text": "reward"}, []),  # a key of every line
        ({"trouble": "cut"}, []),
        ({"side": "eval"}, []),
        ({"task": "other"}, []),
    ],
)
def test_filters(run, get, filters, expected):
    rewrite(run / "episodes/train-000001.jsonl", 2, machine="vm-b")
    assert listed(get("episodes", **filters)) == expected


@pytest.mark.parametrize("limit", [("PAGE", 5), ("SECONDS", -1)])
@pytest.mark.parametrize("order", ["newest", "best"])
def test_pages_hold_each_episode_once_while_the_run_goes_on(run, get, monkeypatch, order, limit):
    whole = listed(get("episodes", order=order))
    monkeypatch.setattr(search, *limit)
    own, seen, address = client(run.parent), [], f"/episodes?run=runs/a&order={order}"
    while address:
        seen += listed(response := own.get(address))
        shutil.copy(run / "episodes/train-000001.jsonl", run / "episodes/train-000003.jsonl")
        address = (more := re.search(r'rel="next" href="([^"]+)', response.text)) and html.unescape(more[1])
    assert seen == whole and len(whole) == 16
    rewards = [json.loads(line)["reward"] for line in (run / "episodes/train-000001.jsonl").read_text().splitlines()]
    assert order != "best" or [rewards[line - 1] for _, line in seen] == sorted(rewards * 2, reverse=True)


def test_a_half_written_last_line_does_no_harm_wherever_it_is_cut(run, get):
    expected, curves = listed(get("episodes")), get("curves").json()
    wholes = {path: path.read_bytes() for path in (run / "metrics.jsonl", run / "episodes/train-000002.jsonl")}
    for share in 0.01, 0.1, 0.5, 0.999:
        for path, whole in wholes.items():
            line = whole.splitlines()[0]
            path.write_bytes(whole + line[: int(share * len(line))])
        (run / "episodes/faults-train-000002.jsonl").write_text('{"format": 1, "st')
        assert {get(route).status_code for route in ROUTES} == {200}
        assert listed(get("episodes")) == expected and get("curves").json() == curves
        assert get("episode", line=9).status_code == 404


@pytest.mark.parametrize("content", [b"", b"\xff\xfe{", b"[1]\n", b'{"step": "x", "status": [], "task": 1}\n'])
def test_damaged_files_cost_only_what_they_held(run, get, content):
    for name in "summary.json", "config.yaml", "metrics.jsonl", "episodes/faults-train-000002.jsonl":
        (run / name).write_bytes(content)
    path = run / "episodes/train-000002.jsonl"
    path.write_bytes(path.read_bytes() + content + b"\n" + path.read_bytes())
    assert {get(route).status_code for route in ROUTES} == {200}
    assert len(listed(get("episodes"))) == 24


def test_any_text_is_shown_as_text(run, get):
    odd = f"{SCRIPT} {{{{ 6 * 7 }}}} \ud83d"
    turn = {"reply": odd, "observation": odd, "role": odd, "images": [odd], "info": {"pointer": odd}}
    named = {"task": odd, "machine": odd, "stop": odd, "spans": [{"name": odd, "start": 1, "seconds": 0}]}
    rewrite(run / "episodes/train-000002.jsonl", observation=odd, system_prompt=odd, turns=[turn], final=turn, **named)
    diagnoses = [dict.fromkeys(["name", "message", "remedy"], odd)]
    (run / "summary.json").write_text(json.dumps({"status": odd, "diagnoses": diagnoses}))
    (run / "config.yaml").write_text(json.dumps({"model": {"path": SCRIPT}, SCRIPT: 1}))
    for route in set(ROUTES) - {"curves", "pulse"}:
        response = get(route)
        assert "<script>" not in response.text and "<img src=x" not in response.text
        assert f"{SCRIPT} {{{{ 6 * 7 }}}} \\ud83d" in text_of(response)
        assert "script-src 'self';" in response.headers["content-security-policy"]
    assert "<script>" not in get("overview", run=SCRIPT).text + get("episodes", text=SCRIPT).text


def test_calls_may_branch_and_outnumber_turns(run, get):
    def call(parent, shared, prompt, sampled, advantage):
        ids = [tokenizer.encode(text).ids for text in (prompt, sampled)]
        return {"parent": parent, "shared": shared, "prompt": ids[0], "sampled": ids[1], "advantage": advantage}

    def turn(after, content):
        request = {"after": after, "messages": [{"role": "tool", "content": content, "images": []}]}
        return {"reply": "r", "observation": "said twice", "request": request}

    tokenizer = Tokenizer.from_str(stand_in_model(load_config().model).tokenizer)
    calls = [call(None, 0, "ab", "né", 1.5), call(0, 5, "c", "d", 0.0), call(0, 1, "e", "f", None)]
    turns = [turn(None, "first"), turn(0, "second"), turn(0, "third"), turn(None, "fourth")]
    rewrite(path := run / "episodes/train-000002.jsonl", calls=calls, turns=turns, observation="", spans=[])
    rewrite(path, 2, calls=calls, turns=[], observation=None)
    for line in 1, 2:
        text = text_of(get("episode", line=line))
        assert "Call 1 advantage +1.5 abné 3 sampled token(s), not trained: a dry run" in text
        assert "Call 2 continues call 1 after 5 tokens" in text and "Call 3 branches from call 1 after 1" in text
    shown = re.findall("first|second|third|fourth|A new conv|A branch from turn 1|said twice", text_of(get("episode")))
    assert shown == ["first", "second", "A branch from turn 1", "third", "A new conv", "fourth"]
    assert listed(get("episodes", text="THIRD")) == [(2, 1)] and get("group").status_code == 200

    (run / "config.yaml").write_text("model: {path: nobody/has-this}")
    text = text_of(get("episode"))
    assert "no tokenizer.json of nobody/has-this" in text and " ".join(map(str, calls[0]["sampled"])) in text
    assert re.findall(r"token\(s\), (.+?) ·", text) == [
        *("trained", "with no advantage to learn from", "not trained: its group was filtered out")
    ]


def test_a_lease_runs_from_the_end_of_its_wait(run, get):
    (run / "config.yaml").write_text("tasks: {walk: {machines: [{name: idle}]}}")
    for line, start, waited in (1, 100, 0), (4, 100, 6):
        spans = [("waiting", start, waited), ("resetting", start + waited, 1), ("scoring", start + waited + 1, 1)]
        spans = [dict(zip(["name", "start", "seconds"], span, strict=True)) for span in spans]
        rewrite(run / "episodes/train-000002.jsonl", line, machine="vm", spans=spans)
    text = text_of(get("machines"))
    assert "vm 2 50% 2.0 s 3.0 s 50% 0" in text and "idle 0 0%" in text


@pytest.mark.parametrize("linked", ["b", "a/evals", "a/episodes", "a/images", "a/*.*", "a/*/*.*"])
def test_no_route_follows_a_link_out_of_the_run_folders(run, get, tmp_path, linked):
    outside = made_up_run(tmp_path / "outside" / "a")
    for folder, word in (run, "plain"), (outside, "SECRET"):
        (folder / "images").mkdir()
        (folder / "images/ab.png").write_text(word)
        (folder / "summary.json").write_text(json.dumps({"status": word}))
        (folder / "config.yaml").write_text(f"model: {word}")
        (folder / "metrics.jsonl").write_text(json.dumps({"step": 1, word: 1}))
        rewrite(folder / "episodes/train-000002.jsonl", task=word)
    for copy in outside.parent / "b", outside / "evals" / "1":
        shutil.copytree(outside, copy, ignore=shutil.ignore_patterns("evals"))
    routes = [*ROUTES, "image"]
    assert "plain" in get("image", name="ab").text  # and now the viewer knows the run, before the links appear

    for target in outside.parent.glob(linked):
        place = run.parent / target.relative_to(outside.parent)
        if place.name != "run.json" and (place.exists() or target.is_dir()):
            shutil.rmtree(place) if place.is_dir() else place.unlink(missing_ok=True)
            place.symlink_to(target)
    for name in "runs/a", "runs/b", "runs/a/evals/1":
        assert not any("SECRET" in get(route, run=name, name="ab").text for route in routes)
    assert "SECRET" in client(outside).get("/image?run=a&name=ab").text


def test_no_route_takes_a_path(run, get, tmp_path):
    outside = made_up_run(tmp_path / "outside")
    (outside / "ab.png").write_text("SECRET")
    (run / "images").mkdir()
    os.mkfifo(run / "images/cd.png")
    for name in "../outside", "runs/../outside", "runs/a/../../outside", "outside", str(outside), "a\0":
        assert {get(route, run=name).status_code for route in set(ROUTES) - {"runs"}} == {404}
    for name in "../../../outside/ab", str(outside / "ab"), "cd", "":
        assert get("image", name=name).status_code == 404
    for name in "..%2Fapp.py", "%2E%2E/app.py", str(outside / "ab.png"):
        assert get(f"static/{name}").status_code == 404


def test_bad_input_gets_a_page_that_says_so(run, get):
    response = get("episodes", first="soon")
    assert response.status_code == 400 and "first: Input should be a valid integer" in response.text
    assert "has no episodes at step 9" in get("timeline", step=9).text and get("group", group=7).status_code == 404
    (run / "run.json").write_text('{"format": 99, "kind": "train"}')
    assert "from a newer rollmesh" in client(run).get("/").text
    for place in run / "nowhere", run / "run.json":
        with pytest.raises(InputError, match="give a run folder"):
            view([str(place)])


def test_on_loopback_other_sites_are_kept_out(run):
    own = client(run)
    assert own.get("/runs", headers={"Host": "rebound.example:8600"}).status_code == 403
    for destination, status in ("image", 403), ("document", 200):
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        assert own.get("/runs", headers=headers).status_code == status


def test_beyond_loopback_every_route_needs_the_token(run, monkeypatch):
    """Nothing here opens a socket."""
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(Access, "listen", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(InputError, match=f"needs a token: export {TOKEN_VARIABLE}"):
        view([str(run)], host="0.0.0.0")
    own = client(run, access=Access("0.0.0.0", TOKEN))
    for route in [*ROUTES, "static/viewer.js"]:
        for wrong in "", "Bearer no", "Basic !", "Basic " + base64.b64encode(f"{TOKEN}:\xff".encode("latin1")).decode():
            response = own.get(f"/{route}?run=a", headers={"Authorization": wrong})
            assert response.status_code == 401 and response.headers["www-authenticate"].startswith("Basic")
        assert own.get(f"/{route}?run=a", auth=("anyone", TOKEN)).status_code == 200
    assert own.get("/runs", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200


def test_components_and_earlier_messages_are_shown_as_text_and_searched(run, get):
    few_shot_run(run.parent / "b")
    for route in "episode", "group":
        response = get(route, run="runs/b")
        text = text_of(response)
        assert f"calls 2.5 exact 1 v1.2/success_rate 7 {MARKUP} 3 brief 0.25" in text
        assert "Environment Which colour? Assistant Crimson. Environment And this? Turn 1" in text
        assert f"I call both. calls 2 Tool First result {MARKUP} turn 2 Tool Second result Turn 2" in text
        assert all(picture.digest in response.text for picture in PICTURES) and "<img src=x" not in response.text
    screens = re.findall(r'<a class="screen".*?</a>', get("episode", run="runs/b").text, re.DOTALL)
    assert ["<circle" in screen for screen in screens] == [False, True, False]
    for words in "crimson", "first result", "sketch":
        response = get("episodes", run="runs/b", text=words)
        assert listed(response) == [(1, 1), (1, 2)]
    assert 'title="calls 2.5, exact 1, ' in response.text and "<img src=x" not in response.text
