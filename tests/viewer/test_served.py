"""The real commands and Chromium: a run in S3, a viewer behind a token, and the viewer inside a live run."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from rollmesh.viewer.app import TOKEN_VARIABLE
from tests.support.commands import DRY, Command, run
from tests.support.s3 import BUCKET, READER, S3Server
from tests.support.viewing import check, drawn, made_up_run, viewing, watched_page, window

pytestmark = pytest.mark.slow
TOKEN = "0123456789abcdef"


def dry_run(folder, gate):
    task = f"tasks.talk={{env: 'tests.support.viewing:Gated', config: {{gate: '{gate}'}}}}"
    return "train", *DRY, "cluster.local=true", task, "rollout={n: 2, groups: 1}", "run.steps=2", f"run.dir={folder}"


@pytest.mark.extended
def test_a_run_in_s3_is_viewed_from_another_host_that_may_only_read(chromium, tmp_path):
    place = f"s3://{BUCKET}/my run"
    (tmp_path / "s3").mkdir()
    with S3Server(tmp_path / "s3").started() as s3:
        run("rollmesh", *dry_run(place, tmp_path / "open"))
        s3.put(f"{place}/summary.json", s3.contents(place)["summary.json"].replace(b"finished", b"failed"))
        s3.put(f"{place}/traceback.txt", b"KeyError: 'oh'")
        stored = s3.contents(place)
        with (
            viewing(place, ROLLMESH_CACHE_DIR=str(tmp_path / "other"), AWS_ACCESS_KEY_ID=READER) as url,
            window(chromium, url) as context,
            watched_page(context, url) as page,
        ):
            page.goto("/")
            expect(page.locator(".tail").first).to_contain_text("KeyError: 'oh'")
            last_line = stored["logs/driver.log"].decode().strip().splitlines()[-1]
            expect(page.locator(".tail", has_text="driver.log")).to_contain_text(last_line)
            check(page, "s3")
            page.locator('[data-metric="train/reward_mean"]').scroll_into_view_if_needed()
            assert drawn(page, "train/reward_mean") == [[0.25, 0.25]]
            page.get_by_role("navigation").get_by_text("Episodes").click()
            expect(page.locator("a.row")).to_have_count(4)
            page.locator("a.row").last.click()
            expect(page.locator(".said .text")).to_have_text("north")
        assert s3.contents(place) == stored


def test_behind_a_token_the_pages_work_with_it_and_nothing_works_without(chromium, tmp_path):
    with viewing(made_up_run(tmp_path / "a"), **{TOKEN_VARIABLE: TOKEN}) as url:
        for credentials in None, {"username": "me", "password": TOKEN[::-1]}:
            with window(chromium, url, http_credentials=credentials) as context:
                for route in "overview", "curves", "logs", "static/viewer.js":
                    assert context.request.get(f"/{route}?run=a").status == 401
        with window(chromium, url, http_credentials={"username": "me", "password": TOKEN}) as context:
            page = context.new_page()
            page.goto("/")
            assert len(drawn(page, "train/reward_mean")[0]) == 2
            (tmp_path / "a/summary.json").write_text('{"status": "stopped"}')
            expect(page.locator("#where")).to_contain_text("stopped")
            page.get_by_role("navigation").get_by_text("Episodes").click()
            expect(page.locator("a.row")).to_have_count(16)
            assert TOKEN not in page.url + page.content()


def test_a_live_run_serves_its_own_pages_until_it_ends(chromium, tmp_path):
    (gate := tmp_path / "gate").touch()
    with Command("rollmesh", *dry_run(tmp_path / "live", gate)) as training:
        url = training.wait_until(lambda: re.search(r"viewer: (http://127\.0\.0\.1:\d+)", training.output))[1]
        with window(chromium, url) as context, watched_page(context, url) as page:
            page.goto("/")
            expect(page.locator("#where")).to_have_text("live running")
            expect(page.locator(".tile", has_text="in step 1").first).to_contain_text("Reward0.25")
            assert drawn(page, "train/reward_mean") == [[0.25]]
            assert "success" not in page.locator("main").inner_text().lower()
            check(page, "live")
            page.get_by_role("navigation").get_by_text("Episodes").click()
            expect(page.locator("a.row")).to_have_text(["train 1 #1", "train 1 #2"])
            page.get_by_role("link", name="Logs").click()
            expect(page.locator(".tail").first).to_contain_text(url)
        gate.unlink()
        assert training.status() == 0
    with pytest.raises(httpx.ConnectError):
        httpx.get(url, trust_env=False)
