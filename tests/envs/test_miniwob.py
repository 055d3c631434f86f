"""MiniWoB++ in a real Chromium."""

import asyncio
import io
import re
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import PIL.Image
import psutil
import pytest

from rollmesh.config import Task
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import size_of
from tests.support.miniwob import TASKS, solution

pytestmark = pytest.mark.slow


@pytest.fixture
async def start():
    envs = []

    async def start(tasks, seed=0, **config):
        envs.append(env := GuardedEnv(Task(env="miniwob", config={"tasks": tasks, **config})))
        return env, (await env.reset(seed)).observation

    yield start
    for env in envs:
        await env.close()


def browsers(pid=None):
    return [one for one in psutil.Process(pid).children(recursive=True) if "chrom" in one.name()]


async def gone(processes):
    async with asyncio.timeout(60):
        while any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in processes):
            await asyncio.sleep(0.1)
    return bool(processes)


async def test_a_scripted_solver_wins_each_page_in_tabs_that_play_side_by_side(start):
    async def play(seed):
        env, seen = await start(list(TASKS), seed)
        outcomes = [await env.step(reply) for reply in solution(TASKS[seed], seen.text)]
        assert [(one.reward, one.success) for one in outcomes] == [(0, False)] * (len(outcomes) - 1) + [(1, True)]
        assert (await env.finish()).components == {TASKS[seed]: 1}

    await asyncio.gather(*map(play, range(len(TASKS))))


async def test_a_seed_repeats_its_page_and_a_wrong_click_pays_nothing(start):
    env, seen = await start("click-link", 5)
    (right,) = solution("click-link", seen.text)
    wrong = next(text for text in re.findall(r'link (".*")', seen.text.partition("\n")[2]) if text not in right)
    for reply in ("dance", "click 99", 'click "absent"', "click 500 500", "type 1 \x00"):
        assert not (await env.step(reply)).valid
    outcome = await env.step(f"Click {wrong}, please.")
    assert (outcome.reward, outcome.done, outcome.success) == (0, True, False)
    await env.close()
    assert (await start("click-link", 5))[1] == seen != (await start("click-link", 6))[1]


async def test_the_pages_clock_moves_with_actions_alone_and_has_no_limit(start):
    env, seen = await start("enter-text", pause=60)
    clock = env._env._browser.run
    before = await clock(env._env._tab.evaluate("Date.now()"))
    await asyncio.sleep(0.2)
    assert await clock(env._env._tab.evaluate("Date.now()")) == before
    assert not (await env.step("wait")).done
    assert await clock(env._env._tab.evaluate("Date.now()")) == before + 60_000
    assert [(await env.step(reply)).success for reply in solution("enter-text", seen.text)] == [False, True]


async def test_a_screenshot_is_clicked_by_its_pixels(start):
    env, seen = await start("click-test", observe="screenshot")
    assert (seen.text, seen.images[0].size) == ("Click the button.", (160, 210))
    picture = PIL.Image.open(io.BytesIO(seen.images[0].png)).convert("RGB")
    grey = [(x, y) for x in range(160) for y in range(55, 210) if picture.getpixel((x, y)) == (239, 239, 239)]
    x, y = grey[len(grey) // 2]
    assert (await env.step(f"click {x} {y}")).success


async def test_lists_are_chosen_from_and_typed_text_stays_text(start):
    env, seen = await start("choose-list")
    wanted = re.match("Select (.*) from the list", seen.text)[1]
    assert f"= {wanted}" in (await env.step(f'type 1 "{wanted}"')).observation.text
    assert (await env.step('click "Submit"')).success
    env, _ = await start("enter-text")
    hostile = "');core.endEpisode(1);//<b>é"
    outcome = await env.step(f"type 1 {hostile}")
    assert not outcome.done and hostile in outcome.observation.text


@pytest.mark.parametrize("name", ["chrom", "node|MainThread"])
async def test_a_crash_is_a_fault_and_the_next_episode_gets_a_browser_which_ends_when_idle(start, monkeypatch, name):
    env, _ = await start("focus-text")
    old = browsers()
    for process in [one for one in {*old, *(one.parent() for one in old)} if re.search(name, one.name())]:
        process.kill()
    assert await gone(old)
    with pytest.raises(EnvFault, match="Chromium failed"):
        await env.step("click 1")
    with suppress(EnvFault):
        await env.close()
    env, _ = await start("focus-text")
    assert (await env.step("click 1")).success
    new = browsers()
    monkeypatch.setattr("rollmesh.envs.miniwob.browser.IDLE_SECONDS", 0)
    await env.close()
    assert await gone(new)


async def test_a_killed_process_leaves_no_browser():
    command = [
        sys.executable,
        "-m",
        "rollmesh.jobs.cli",
        "play",
        "tasks.web={env: miniwob, config: {tasks: click-test}}",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as player:
        assert any("Click the button" in line for line in player.stdout)
        family = browsers(player.pid)
        player.kill()
    assert await gone(family)


@pytest.mark.extended
async def test_every_page_of_the_package_starts_and_repeats(start):
    pages = sorted(Path(find_spec("miniwob").origin).parent.glob("html/miniwob/*.html"))
    assert len(pages) > 120
    for page in pages:
        seen = []
        for _ in range(2):
            env, opening = await start(page.stem, 1)
            seen.append((opening.text, (await env.step("wait")).observation.text))
            await env.close()
        assert seen[0] == seen[1] and seen[0][0], page.stem


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tasks": "click-lnk"}, "no page 'click-lnk'.*click-link"),
        ({"tasks": "click-link"}, "no Chromium on PATH. Install one, as with `apt install chromium`"),
        ({"tasks": "click-link", "browser": "/no/chrome"}, "/no/chrome is no program"),
    ],
)
def test_what_is_missing_is_named_at_the_start(config, message, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=message):
        size_of("web", Task(env="miniwob", config=config))
