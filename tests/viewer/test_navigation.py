"""Getting about in the viewer with Back, the keys and the mouse, in Chromium, on made-up runs."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from rollmesh.store.files import read_lines
from tests.support.viewing import SCRIPT, check, drawn, made_up_run, watched_page, window

pytestmark = pytest.mark.slow
REWARD = "train/reward_mean"
STEPS = 12


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("viewed") / "runs"
    walk = made_up_run(root / "walk", steps=STEPS, n=8, turns=3)
    shutil.copy(walk / "episodes/train-000001.jsonl", walk / "episodes/eval-000010.jsonl")
    made_up_run(root / "long", steps=1, groups=1, n=2, turns=100)
    failed = made_up_run(root / "failed")
    summary = {"status": "failed", "steps": 2, "faults": 1, "time": {"generating": 0.55, "updating": 0.3}}
    summary["eval"] = {"walk": {"step": 2, "reward_mean": 0.42, "success_rate": 0.0}}
    (failed / "summary.json").write_text(json.dumps(summary))
    fault = {"task": "walk", "item": 0, "group": 0, "message": "the screen went black"}
    (failed / "episodes/faults-train-000002.jsonl").write_text(json.dumps(fault) + "\n")
    (failed / "traceback.txt").write_text(f'Traceback (most recent call last):\n  File "a.py"\nKeyError: {SCRIPT}\n')
    (failed / "logs").mkdir()
    for name in "driver", "policy":
        (failed / f"logs/{name}.log").write_text("".join(f"{name} line {number}\n" for number in range(100)))
    return root


@pytest.fixture
def own_page(chromium, served):
    """In a window of its own, since a fake clock holds for all of a window's pages."""
    _, url = served
    with window(chromium, url) as context, watched_page(context, url) as page:
        yield page


def press(page, key, heading):
    page.wait_for_load_state()
    page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text(heading)


def choose(page, label, option):
    with page.expect_navigation():
        page.get_by_label(label).select_option(option)


def test_after_back_the_form_shows_the_filters_that_the_list_applies(page):
    page.goto("/episodes?run=runs/walk&side=train")
    rows, success, text = page.locator("a.row"), page.get_by_label("Success"), page.get_by_role("searchbox")
    choose(page, "Success", "no")
    expect(rows).to_have_count(2 * STEPS)
    text.fill("nowhere")
    text.press("Enter")
    expect(page.get_by_text("No episode matches.")).to_be_visible()

    page.go_back()
    expect(rows).to_have_count(2 * STEPS)
    assert (success.input_value(), text.input_value()) == ("False", "")
    page.go_back()
    expect(rows).to_have_count(50)
    assert (success.input_value(), text.input_value()) == ("", "")
    page.go_forward()
    expect(success).to_have_value("False")

    # Playwright turns off the cache from which a browser brings a page back just as it was left.
    text.fill("nowhere")
    page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', { persisted: true }))")
    assert (success.input_value(), text.input_value()) == ("False", "")


def test_the_arrow_keys_and_the_episodes_tab_stay_within_a_filter(page):
    page.goto("/episodes?run=runs/walk")
    choose(page, "Success", "no")
    page.locator("a.row").first.click()
    expect(page.locator("h1")).to_have_text("Train step 12, episode 8")
    expect(page.locator("a[rel=prev]")).not_to_have_attribute("href", re.compile(""))
    press(page, "ArrowRight", "Train step 12, episode 16")
    press(page, "ArrowRight", "Train step 11, episode 8")
    press(page, "ArrowLeft", "Train step 12, episode 16")
    page.get_by_text("side by side").click()
    expect(page.locator("h1")).to_have_text("Train step 12, group 1")
    press(page, "ArrowRight", "Train step 11, group 0")
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator("h1")).to_have_text("Train step 11")
    page.get_by_role("link", name="Episodes").click()
    expect(page.get_by_label("Success")).to_have_value("False")
    expect(page.locator("a.row")).to_have_count(2 * STEPS + 2)


def test_the_list_turns_its_pages_both_ways(page):
    page.goto("/episodes?run=runs/walk&success=true")
    rows = page.locator("a.row")
    first = rows.all_text_contents()
    with page.expect_navigation():
        page.keyboard.press("ArrowRight")
    second = rows.all_text_contents()
    assert len({*first, *second}) == 100
    page.locator("a[rel=prev]").scroll_into_view_if_needed()
    check(page, "second-page")
    rows.first.click()
    page.get_by_role("link", name="Episodes").click()
    expect(rows).to_have_text(second)
    page.locator("a[rel=prev]").click()
    expect(rows).to_have_text(first)
    expect(page.locator("a[rel=prev][href]")).to_have_count(0)


@pytest.mark.parametrize("pause", [0, 350])
def test_a_zoom_is_kept_in_the_address_and_a_double_click_resets_it(own_page, pause):
    page = own_page

    def span():
        drawn(page, REWARD)
        low, high = chart.evaluate("chart => chart.layout.xaxis.range")
        return high - low

    def centre_of_a_point():
        box = chart.locator(".point").nth(chart.locator(".point").count() // 2).bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    page.goto("/overview?run=runs/walk")
    chart = page.locator(f'[data-metric="{REWARD}"]')
    whole, box = span(), chart.bounding_box()
    page.mouse.move(box["x"] + 0.35 * box["width"], box["y"] + 80)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.75 * box["width"], box["y"] + 80, steps=5)
    page.mouse.up()
    page.wait_for_url(re.compile(r"x\.train"))
    zoomed = span()
    assert zoomed < 0.6 * whole

    page.reload()
    assert span() == pytest.approx(zoomed, rel=1e-4)
    page.mouse.move(*centre_of_a_point())
    expect(page.locator(".hovertext")).to_be_visible()
    page.mouse.click(*centre_of_a_point())
    page.wait_for_url("**/episodes?*")
    page.go_back()
    assert span() == pytest.approx(zoomed, rel=1e-4)

    page.clock.install()  # so that a busy host cannot draw the two clicks apart
    page.mouse.move(*centre_of_a_point())
    expect(page.locator(".hovertext")).to_be_visible()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    for count in 1, 2:
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.clock.run_for(pause)
    page.clock.run_for(2000)
    page.clock.resume()
    expect(chart.locator(".point")).to_have_count(STEPS)
    assert span() == pytest.approx(whole) and page.url.endswith("/overview?run=runs%2Fwalk")


def test_a_smoothed_curve_tells_each_steps_own_value(page, runs):
    own = read_lines(runs / "walk/metrics.jsonl")[5][REWARD]
    page.goto("/overview?run=runs/walk&smoothing=0.9")
    page.get_by_label("Filter metrics").fill("reward")
    page.reload()
    expect(page.get_by_label("Filter metrics")).to_have_value("reward")
    _, smoothed = drawn(page, REWARD)
    page.locator(f'[data-metric="{REWARD}"] .point').nth(5).hover(force=True)
    expect(page.locator(".hovertext")).to_have_text(f"step 6: {own:.4g} (smoothed {smoothed[5]:.4g})")
    check(page, "smoothed")


def test_curves_go_against_episodes_played_or_machine_hours(page, runs):
    rows = [row for row in read_lines(runs / "walk/metrics.jsonl") if REWARD in row]
    page.goto("/overview?run=runs/walk")
    page.get_by_label("Against").select_option("machine_hours")
    page.reload()
    drawn(page, REWARD)
    chart = page.locator(f'[data-metric="{REWARD}"]')
    episodes = [episode for path in runs.glob("walk/episodes/train-*") for episode in read_lines(path)]
    held = sum(span["seconds"] for episode in episodes for span in episode["spans"] if span["name"] != "waiting")
    assert chart.evaluate("chart => chart.data[0].x.at(-1)") == pytest.approx(held / 3600, rel=0.01)
    page.goto("/overview?run=runs/walk&across=episodes")
    drawn(page, REWARD)
    assert chart.evaluate("chart => chart.data[0].x.at(-1)") == len(episodes)
    chart.locator(".point").nth(5).click(force=True)
    page.wait_for_url(re.compile(f"first={rows[5]['step']}&"))


def test_a_timeline_keeps_its_step_and_its_zoom(page):
    page.goto("/timeline?run=runs/walk&side=eval")
    page.wait_for_url(re.compile("step=10"))
    page.get_by_label("Zoom").fill("2")
    page.get_by_label("Go to a step").fill("3")
    page.get_by_label("Go to a step").press("Enter")
    expect(page.locator("h1")).to_have_text("Train step 3")
    press(page, "ArrowRight", "Train step 4")
    for _ in range(2):
        expect(page.get_by_label("Zoom")).to_have_value("2")
        assert page.locator(".lanes").bounding_box()["width"] > 3.5 * 1280
        page.go_back()


def test_each_of_100_turns_has_its_call_beside_it_and_can_be_jumped_to(page):
    page.goto("/episode?run=runs/long")
    check(page, "long-episode")
    for number in 87, 3:
        page.locator(".jumps").get_by_role("link", name=str(number), exact=True).click()
        for part in page.locator(".said").nth(number - 1), page.locator(f"#call-{number}"):
            expect(part).to_be_in_viewport(ratio=1)
            strip = page.locator(".jumps").bounding_box()
            assert 0 < strip["y"] + strip["height"] <= part.bounding_box()["y"]
        check(page, f"turn-{number}")


def test_a_group_of_8_fits_the_window(page):
    page.goto("/group?run=runs/walk")
    check(page, "group-of-8")
    expect(page.locator(".member")).to_have_count(8)
    for member in page.locator(".member").all():
        expect(member).to_be_in_viewport(ratio=1)
        expect(member.locator(".said").first).to_be_in_viewport(ratio=1)


def test_a_failed_run_shows_why_and_its_faults_tile_leads_to_them(page):
    page.goto("/runs")
    page.get_by_role("button").click()
    expect(page.locator(".note")).to_contain_text("Tick the runs")
    check(page, "none-ticked")
    page.get_by_role("link", name="runs/failed").click()
    expect(page.locator(".tail").first).to_contain_text(f"KeyError: {SCRIPT}")
    expect(page.get_by_text("driver line 99")).to_be_in_viewport()
    check(page, "failed")
    page.locator(".tile", has_text="Faults").click()
    expect(page.get_by_text("the screen went black")).to_be_in_viewport()
