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
from rollmesh.store.files import to_lines
from rollmesh.viewer import logs, pages, search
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


def arrow(response, way):
    found = re.search(f'rel="{way}"[^>]* href="([^"]+)', response.text)
    return found and html.unescape(found[1])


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
        address = arrow(response, "next")
    assert len(set(seen)) == len(seen)
    seen = [(step, line) for step, line in seen if step < 3]  # by reward, the new step has places on later pages
    assert seen == whole and len(whole) == 16
    rewards = [json.loads(line)["reward"] for line in (run / "episodes/train-000001.jsonl").read_text().splitlines()]
    assert order != "best" or [rewards[line - 1] for _, line in seen] == sorted(rewards * 2, reverse=True)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [("PAGE", 3), ("SECONDS", -1)])
@pytest.mark.parametrize("order", ["newest", "oldest", "worst"])
def test_the_pages_before_hold_what_came_before(run, get, monkeypatch, order, limit):
    whole = listed(get("episodes", order=order, success=True))
    monkeypatch.setattr(search, *limit)
    own, seen = client(run.parent), []
    address = f"/episodes?run=runs/a&order={order}&success=true&before=train-{whole[-1][0]}-{whole[-1][1]}"
    while address:
        seen = listed(response := own.get(address)) + seen
        address = arrow(response, "prev")
    assert seen == whole[:-1] and len(whole) == 12


@pytest.mark.slow
@pytest.mark.parametrize("glance", [60, -1])
@pytest.mark.parametrize("filters", ["success=false", "text=gehe&order=oldest", "item=1&order=best", ""])
def test_an_episodes_arrows_walk_the_list_that_led_to_it(run, monkeypatch, filters, glance):
    def walk(address, way):
        seen = []
        while address:
            response = own.get(address)
            seen.append(tuple(map(int, re.search(r"step (\d+), episode (\d+)", response.text).groups())))
            address = arrow(response, way)
        return list(dict.fromkeys(seen))  # an arrow that finds nothing stays on its page

    monkeypatch.setattr(pages, "GLANCE", glance)
    own = client(run.parent)
    response = own.get(f"/episodes?run=runs/a&{filters}")
    rows = [html.unescape(address) for address in re.findall('class="row" href="([^"]+)', response.text)]
    assert walk(rows[0], "next") == listed(response) == walk(rows[-1], "prev")[::-1]


def test_a_groups_arrows_pass_over_groups_without_a_match(run, get):
    own = client(run.parent)
    second = own.get(arrow(get("group", step=2, group=1, list="item=1&order=best"), "next"))
    assert "Train step 1, group 1" in second.text and not arrow(second, "next")
    assert "Train step 2, group 1" in own.get(arrow(second, "prev")).text
    assert "Train step 1, group 0" in own.get(arrow(get("group", step=1, group=1), "prev")).text


def test_the_timeline_goes_to_a_step_on_whichever_side_has_it(run, get):
    shutil.copy(run / "episodes/train-000002.jsonl", run / "episodes/eval-000002.jsonl")
    for side, step, expected in ("eval", 1, "Train step 1"), ("eval", 2, "Eval step 2"), ("train", 2, "Train step 2"):
        text = text_of(get("timeline", side=side, step=step))
        assert expected in text and "nearest" not in text
    text = text_of(get("timeline", side="eval", step=9))
    assert "Eval step 2" in text and "has no episodes at step 9" in text


@pytest.mark.parametrize("info", [["pointer", 1], "pointer", 0, 2.5, None, {"pointer": {"a": 1}}])
def test_an_episode_is_shown_whatever_its_info_and_its_tools_are(run, get, info):
    turn = {"reply": "odd", "images": ["ab"], "info": info}
    rewrite(run / "episodes/train-000002.jsonl", turns=[turn, turn], final=turn, tools=info)
    assert listed(get("episodes", text="odd")) == [(2, 1)] and "4 scored episode(s)" in text_of(get("group"))
    shown = "info" + " ".join(json.dumps(info, indent=1).split())
    assert text_of(get("episode")).count(shown) == (0 if info is None else 3)


def test_comparing_no_runs_asks_for_some(run):
    text = text_of(client(run.parent).get("/compare"))
    assert "Tick the runs" in text and "runs/a" in text


def test_a_failed_run_shows_its_traceback_and_the_end_of_its_logs(run, get):
    (run / "logs").mkdir()
    lines = "".join(f"line {number}.\n" for number in range(logs.MAX_BYTES))
    (run / "logs/driver.log").write_text(f"{lines}\x1b[31mred\x1b[0m at http://me:hunter2hunter2@host\n")
    (run / "logs/collector.log").write_bytes(b"\xff" + b"one long line " * logs.MAX_BYTES + b"ends\n")
    (run / "logs/sessions.log").touch()
    assert "driver.log" not in get("overview").text
    (run / "summary.json").write_text('{"status": "failed", "faults": 3}')
    assert "driver.log" in get("overview").text and "traceback.txt" not in get("overview").text
    (run / "traceback.txt").write_text("ZeroDivisionError: oh")
    for route in "overview", "logs":
        text = text_of(get(route))
        assert "traceback.txt ZeroDivisionError: oh driver.log, its end line " in text and "line 0." not in text
        assert "red at http://***@host collector.log" in text and "long line ends" in text
        assert "sessions.log" not in text and len(text) < 2.1 * logs.MAX_BYTES
    assert "The episode files lack 3 more" in text_of(get("machines"))


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ({"generating": 0.5, "updating": 0.3}, [50, 30, 20]),
        ({"waiting": 0.3334, "generating": 0.3333, "updating": 0.3333}, [34, 33, 33]),
        ({"waiting": 0, "generating": 0.9, "updating": 0.3}, [0, 75, 25]),
    ],
)
def test_shares_of_time_add_up(run, get, shares, expected):
    (run / "summary.json").write_text(json.dumps({"time": shares}))
    spans = [{"name": name, "start": 0, "seconds": 1} for name in ("waiting", "generating", "stepping")]
    rewrite(run / "episodes/train-000002.jsonl", spans=spans)
    assert list(map(int, re.findall(r"<b>(\d+)%", get("overview").text))) == expected
    for route in "episode", "timeline":
        assert sum(map(int, re.findall(r"<b>(\d+)%", get(route).text))) == 100


def scored(run, **rates):
    """Give each task a held-out reward of 0.42 and that success rate, or none."""
    row = {"step": 1, "train/reward_mean": 0.5}
    for task, rate in rates.items():
        row[f"eval/{task}/reward_mean"] = 0.42
        row[f"eval/{task}/reward/success_rate"] = 0  # a component
        if rate is not None:
            row |= dict.fromkeys(["train/success_rate", f"eval/{task}/success_rate", f"eval/{task}/pass@2"], rate)
    evaluated = {task: {"step": 1, "reward_mean": 0.42, "success_rate": rate} for task, rate in rates.items()}
    (run / "metrics.jsonl").write_text(to_lines([row]))
    (run / "summary.json").write_text(json.dumps({"eval": evaluated}))
    (run / "config.yaml").write_text(json.dumps({"tasks": {task: {"env": "maze"} for task in rates}}))
    return set(row) - {"step"}


@pytest.mark.parametrize("rate", [None, 0.0])
def test_a_run_that_never_reports_success_shows_its_reward(run, get, rate):
    scored(run, walk=rate)
    for line in range(1, 9):
        rewrite(run / "episodes/train-000002.jsonl", line, success=False, machine="vm", turns=[{"done": True}])
    (run / "episodes/train-000001.jsonl").unlink()
    for route in "overview", "runs", "compare", "episode", "group", "machines":
        assert "success" not in text_of(get(route)).lower(), route
    assert "Held-out reward0.42" in text_of(get("overview")) and "0.42" in text_of(get("runs"))
    assert "no success" not in get("episodes").text
    kept = {"train/reward_mean", "eval/walk/reward_mean", "eval/walk/reward/success_rate"}
    assert set(get("curves").json()[0]["curves"]) == kept


def test_success_is_shown_for_the_tasks_and_comparisons_that_have_it(run, get):
    keys = scored(run, talk=0.0, walk=0.25)
    text = text_of(get("overview"))
    assert "Held-out reward0.42talk" in text and "Held-out success25%walk" in text
    assert "\N{EN DASH} · 25%" in text_of(get("runs")) and "no success" in get("episodes").text
    assert keys - set(get("curves").json()[0]["curves"]) == {"eval/talk/success_rate", "eval/talk/pass@2"}
    keys = scored(made_up_run(run.parent / "b"), walk=0.0)
    assert set(get("curves", run=["runs/a", "runs/b"]).json()[1]["curves"]) == keys


@pytest.mark.slow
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
    (run / "traceback.txt").write_bytes(odd.encode(errors="backslashreplace"))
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


def test_forced_and_refused_tokens_are_told_from_the_rest(run, get):
    tokenizer = Tokenizer.from_str(stand_in_model(load_config().model).tokenizer)
    prompt, sampled, reply = (tokenizer.encode(text).ids for text in ("Q", "x?", "[xy]"))
    forced = {"ids": reply, "places": [1, 2]}
    calls = [{"prompt": prompt, "sampled": sampled, "logprobs": [0, -9], "forced": forced}, {"parent": 0, "shared": 4}]
    rewrite(run / "episodes/train-000002.jsonl", calls=calls)
    page = get("episode")
    assert re.findall(r', forced">(.)<', page.text) == ["[", "y", "]"]
    assert re.findall(r'class="refused" data-shade="4"[^>]*>(.)<', page.text) == ["?"]
    assert "Q[x?y] 2 sampled" in text_of(page) and "3 forced" in text_of(page)
    assert "Call 2 branches from call 1 after 4" in text_of(page)


def test_a_lease_runs_from_the_end_of_its_wait(run, get):
    (run / "config.yaml").write_text("tasks: {walk: {machines: [{name: idle}]}}")
    for line, start, waited in (1, 100, 0), (4, 100, 6):
        spans = [("waiting", start, waited), ("resetting", start + waited, 1), ("scoring", start + waited + 1, 1)]
        spans = [dict(zip(["name", "start", "seconds"], span, strict=True)) for span in spans]
        rewrite(run / "episodes/train-000002.jsonl", line, machine="vm", spans=spans)
    text = text_of(get("machines"))
    assert "vm 2 50% 2.0 s 3.0 s 50% 0" in text and "idle 0 0%" in text


@pytest.mark.slow
@pytest.mark.parametrize("linked", ["b", "a/evals", "a/episodes", "a/images", "a/logs", "a/*.*", "a/*/*.*"])
def test_no_route_follows_a_link_out_of_the_run_folders(run, get, tmp_path, linked):
    outside = made_up_run(tmp_path / "outside" / "a")
    for folder, word in (run, "plain"), (outside, "SECRET"):
        (folder / "images").mkdir()
        (folder / "logs").mkdir()
        for name in "images/ab.png", "logs/driver.log", "traceback.txt":
            (folder / name).write_text(word)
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


@pytest.mark.slow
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
    assert "has no episodes at step 9" in get("episode", step=9).text and get("group", group=7).status_code == 404
    assert get("episodes", after="soon").status_code == get("episode", list="first=soon").status_code == 400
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


@pytest.mark.slow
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
        assert "I call both. calls 2" in text
        assert f"Tool First result {MARKUP} turn 2 Tool Second result Turn 2" in text
        assert all(picture.digest in response.text for picture in PICTURES) and "<img src=x" not in response.text
    screens = re.findall(r'<a class="screen".*?</a>', get("episode", run="runs/b").text, re.DOTALL)
    assert ["<circle" in screen for screen in screens] == [False, True, False]
    for words in "crimson", "first result", "sketch":
        response = get("episodes", run="runs/b", text=words)
        assert listed(response) == [(1, 1), (1, 2)]
    assert 'title="calls 2.5, exact 1, ' in response.text and "<img src=x" not in response.text
