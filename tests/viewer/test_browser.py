"""`rollmesh view` on a real run of a tiny vision model, in Chromium."""

import asyncio
import json
import re
import shutil

import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer

from rollmesh.config import load_config
from rollmesh.driver.diagnoses import SHORT_ANSWER
from rollmesh.store.files import append_line, read_lines
from tests.support import local
from tests.support.commands import summary_of
from tests.support.components import MARKUP, few_shot_run
from tests.support.viewing import SCRIPT, Dialog, LeasedSessions, check, drawn
from tests.support.vision import make_vision_model

pytestmark = pytest.mark.slow
RUN = "runs/desk"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The run, and a sweep whose trials are copies of it."""
    root = tmp_path_factory.mktemp("viewed")
    task = {"env": "tests.support.viewing:Dialog", "max_turns": 2, "machines": [{"name": "vm-a"}, {"name": "vm-b"}]}
    settings = local.tiny_run(make_vision_model(root / "model", "idefics3"), root)
    settings = [one for one in settings if not one.startswith("tasks.")]
    settings += [f"run.dir={root}/{RUN}", f"tasks.desk={json.dumps(task)}", "run.steps=3"]
    config = load_config((), [*settings, f"rollout.max_tokens={SHORT_ANSWER + 1}"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "LocalSessions", LeasedSessions)
        patch.setattr(Dialog, "faults", 1)
        asyncio.run(local.LocalMesh(config).train())
    sweep, trials = root / "runs" / "search", {}
    for number, rate in enumerate(["0.001", SCRIPT]):
        trial = shutil.copytree(root / RUN, sweep / f"trial-00{number}", ignore=shutil.ignore_patterns("checkpoints"))
        (trial / "config.yaml").write_text((trial / "config.yaml").read_text().replace("lr: 0.001", f"lr: {number}"))
        trials[trial.name] = {"point": {"optim.lr": rate}, "status": "finished"}
    (sweep / "sweep.json").write_text(json.dumps({"format": 1, "trials": trials}))
    return root / "runs"


@pytest.mark.extended
def test_runs_curves_and_comparisons(page, runs):
    rewards = [row["train/reward_mean"] for row in read_lines(runs / "desk/metrics.jsonl")[1:]]
    page.goto("/")
    expect(page.locator("tr", has_text="trial-001")).to_contain_text(SCRIPT)
    check(page, "runs")

    page.get_by_label(f"Compare {RUN}").check()
    page.get_by_label("Compare runs/search/trial-000").check()
    page.get_by_role("button").click()
    assert drawn(page, "train/reward_mean") == [rewards, rewards]
    page.get_by_text("1 setting(s) differ").click()
    expect(page.locator(".differences .text")).to_have_text(["optim.lr", "0.001", "0"])

    page.go_back()
    page.get_by_role("link", name="runs/search", exact=True).click()
    assert len(drawn(page, "train/reward_mean")) == 2
    page.locator('[data-metric="train/reward_mean"] .point').last.hover(force=True)
    expect(page.locator(".hovertext")).to_contain_text("optim.lr=<script>")
    check(page, "sweep")

    page.get_by_role("link", name="trial-000").click()
    page.wait_for_url("**/overview?*")
    assert drawn(page, "train/reward_mean") == [rewards]
    for diagnosis in (diagnoses := summary_of(runs / "desk")["diagnoses"]):
        expect(page.locator(".diagnosis", has_text=diagnosis["message"])).to_contain_text(diagnosis["remedy"])
    assert diagnoses  # a random model's replies all run into the token limit
    check(page, "overview")

    # The run goes on, and the page follows it.
    append_line(runs / "search/trial-000/metrics.jsonl", {"step": 4, "train/reward_mean": 7.5})
    expect(page.locator(".tile", has_text="Reward").first).to_contain_text("7.5")
    expect(page.locator('[data-metric="train/reward_mean"] .point')).to_have_count(4)
    page.keyboard.press("/")
    page.keyboard.type("train/reward_mean")
    expect(page.locator("figure:visible")).to_have_count(1)
    page.locator('[data-metric="train/reward_mean"] .point').nth(1).click(force=True)
    expect(page.locator("a.row")).to_have_text([f"train 2 #{line}" for line in range(1, 9)])


def test_episodes_groups_timelines_machines_and_config(page, runs):
    files = {path.stem: read_lines(path) for path in (runs / "desk/episodes").iterdir()}
    (fault,) = files.pop("faults-eval-000000")
    episodes = [episode for lines in files.values() for episode in lines]
    page.goto(f"/episodes?run={RUN}")
    expect(page.locator("a.row")).to_have_count(len(episodes))
    check(page, "episodes")
    page.get_by_label("Success").select_option("yes")
    successes = sum(episode["success"] for episode in episodes)
    assert 0 < successes < len(episodes)
    expect(page.locator("a.row")).to_have_count(successes)

    line, episode = next(
        (line, one)
        for line, one in enumerate(files["train-000001"], 1)
        if "pointer" in one["turns"][0]["info"] and one["calls"][0]["advantage"]
    )
    page.goto(f"/episodes?run={RUN}&side=train&last=1")
    page.locator("td.brief").nth(line - 1).click()
    expect(page.locator(".shown .text").first).to_have_text(f"Save the file. {SCRIPT}")
    expect(screen := page.locator(".screen img").first).to_have_js_property("naturalWidth", 320)
    box, dot = screen.bounding_box(), page.locator(".screen").first.locator(".dot").first.evaluate(_CENTRE)
    clicked = [(dot[0] - box["x"]) / box["width"], (dot[1] - box["y"]) / box["height"]]
    assert clicked == pytest.approx(episode["turns"][0]["info"]["pointer"][0], abs=0.005)
    call, stored = page.locator("#call-1"), episode["calls"][0]
    tokenizer = Tokenizer.from_file(str(runs.parent / "model/tokenizer.json"))
    assert call.locator(".context").text_content() == tokenizer.decode(stored["prompt"], skip_special_tokens=False)
    titles = call.locator(".sampled span").evaluate_all("tokens => tokens.map(token => token.title)")
    assert [int(re.match(r"id (\d+)", title)[1]) for title in titles] == stored["sampled"]
    expect(call).to_contain_text(f"advantage {stored['advantage']:+.3g}")
    expect(call).to_contain_text("token(s), trained")
    check(page, "episode")

    page.get_by_text("side by side").click()
    expect(page.locator(".member")).to_have_count(4)
    first, second = (page.locator(".member").nth(number).bounding_box() for number in (0, 1))
    assert first["y"] == second["y"] and first["x"] + first["width"] <= second["x"]
    check(page, "group")

    page.get_by_role("link", name="Timeline").click()
    expect(page.locator("h1")).to_have_text("Train step 1")
    page.goto(f"/timeline?run={RUN}")
    expect(page.locator("h1")).to_have_text("Eval step 3")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("h1")).to_have_text("Train step 3")
    phases = page.locator(".lanes rect").evaluate_all("bars => bars.map(bar => bar.dataset.phase)")
    assert sorted(phases) == sorted(span["name"] for one in files["train-000003"] for span in one["spans"])
    assert {"waiting", "generating", "stepping", "scoring"} <= set(phases)
    check(page, "timeline")

    page.get_by_role("link", name="Machines").click()
    for name in "vm-a", "vm-b":
        leases = sum(one["machine"] == name for one in [*episodes, fault])
        expect(page.locator(".machines tr", has_text=name).locator("td").nth(1)).to_have_text(str(leases))
    expect(page.locator(".faults")).to_contain_text(f"the screen went black {SCRIPT}")
    check(page, "machines")
    page.locator("rect[data-phase=fault]").click()
    expect(page.locator(".faults")).to_contain_text(fault["machine"])

    page.get_by_role("link", name="Config").click()
    expect(page.locator("tr", has_text="tasks.desk.max_turns")).to_contain_text("2")
    check(page, "config")


_CENTRE = "dot => { const box = dot.getBoundingClientRect(); return [box.x + box.width / 2, box.y + box.height / 2] }"


def test_components_and_tasks_have_charts_of_their_own(page, runs):
    def charted(section):
        charts = page.locator("#curves section", has=page.get_by_role("heading", name=section)).locator(".chart")
        return charts.evaluate_all("charts => charts.map(chart => chart.dataset.metric)")

    few_shot_run(runs / "one", steps=3)
    few_shot_run(runs / "two", ["quiz", "openai/gsm8k"], steps=3)
    page.goto("/overview?run=runs/one")
    assert drawn(page, "train/quiz/reward/exact") == [[0.5] * 3]
    assert charted("Training by task") == [] and not any("/reward/" in key for key in charted("Results"))
    assert {"eval/quiz/reward/v1.2/success_rate", f"train/quiz/reward/{MARKUP}"} < set(charted("Reward components"))
    expect(page.locator("figcaption", has_text="eval/quiz/reward/v1.2/success_rate").locator("b")).to_have_text("7")
    check(page, "components")

    page.goto("/overview?run=runs/two")
    page.get_by_label("Filter metrics").fill("train/openai/gsm8k/success_rate")
    assert drawn(page, "train/openai/gsm8k/success_rate") == [[0.5] * 3] and len(charted("Training by task")) == 4
    page.locator('[data-metric="train/openai/gsm8k/success_rate"] .point').nth(1).click(force=True)
    expect(page.locator("a.row")).to_have_text(["train 2 #3", "train 2 #4"])
    page.locator("a.row").first.click()
    expect(page.locator(".components").first).to_contain_text(f"{MARKUP} 3")
    check(page, "episode-components")
