"""A small desktop whose runs show all that the viewer can; made-up run folders; and a browser."""

import asyncio
import json
import os
import random
import re
import shutil
import signal
import zlib
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageDraw

from rollmesh import Env, EnvFault, Observation, Outcome
from rollmesh.harness.guard import GuardedEnv
from rollmesh.store.episodes import episode_records
from rollmesh.store.files import FORMAT, to_json, to_lines
from rollmesh.types import Call, Episode, Group, GroupSpec, ResetResult, Span, Stop, Turn
from tests.support.commands import Command
from tests.support.namespaces import lacking

SCRIPT = '<script>document.title = "ran"</script><img src=x onerror="document.title = `ran`">'


class Dialog(Env):
    """A checksum of the reply decides which of two buttons is clicked. The first step after `faults = 1` fails."""

    faults = 0
    BUTTONS = (0.25, 0.75), (0.75, 0.75)

    async def reset(self, seed):
        picture = Image.new("RGB", (320, 200), "#dfe6f0")
        draw = ImageDraw.Draw(picture)
        draw.text((160, 60), f"Save the changes to file {seed % 100}?", "black", anchor="mm", font_size=16)
        for (x, y), name in zip(self.BUTTONS, ("Save", "Cancel"), strict=True):
            draw.rounded_rectangle((320 * x - 50, 200 * y - 18, 320 * x + 50, 200 * y + 18), 5, "white", "grey")
            draw.text((320 * x, 200 * y), name, "black", anchor="mm", font_size=14)
        self.picture = picture
        return Observation(f"Save the file. {SCRIPT}", [picture])

    async def step(self, reply):
        await asyncio.sleep(0.01)
        if Dialog.faults:
            Dialog.faults -= 1
            raise EnvFault(f"the screen went black {SCRIPT}")
        choice = zlib.crc32(reply.encode()) % 3
        if choice == 2:
            return Outcome(Observation("That was no action."), -0.1, valid=False)
        saved, info = choice == 0, {"pointer": [self.BUTTONS[choice]], SCRIPT: SCRIPT}
        after = Observation("Saved.") if saved else Observation("It asks again.", [self.picture])
        return Outcome(after, float(saved), done=saved, success=saved, info=info)


class Gated(Env):
    """Gives a reward and never a success. From step 2 on, it waits while the file `gate` exists."""

    async def reset(self, seed):
        while self.training_progress.step >= 2 and Path(self.config["gate"]).exists():
            await asyncio.sleep(0.05)
        return Observation("Say something.")

    async def step(self, reply):
        return Outcome(Observation(""), 0.25, done=True)


class LeasedSessions:
    """`LocalSessions`, for a task whose machines hold one episode each."""

    def __init__(self, tasks):
        (self.task,) = tasks.values()
        self.free = asyncio.Queue()
        for machine in self.task.machines:
            self.free.put_nowait(machine)

    async def open(self, task, isolated):
        machine, free = await self.free.get(), self.free

        class Leased(GuardedEnv):
            async def close(self):
                await super().close()
                free.put_nowait(machine)

        return Leased(self.task, machine)


def made_up_run(path, steps=2, groups=2, n=4, turns=2, tokens=8):
    """A dry run in the store's own format. The last episode of each group fails, after an invalid action."""
    (path / "episodes").mkdir(parents=True)
    (path / "run.json").write_text(to_json({"format": FORMAT, "kind": "train"}))
    (path / "config.yaml").write_text("engine: {name: scripted}\ntasks: {walk: {env: maze}}\n")
    (path / "summary.json").write_text(to_json({"status": "finished", "steps": steps, "episodes": steps * groups * n}))
    rng = random.Random(0)
    spent = {"rollout/episodes": groups * n, "time/episode_generating": turns, "time/episode_environment": turns}
    rows = [{"step": step, "train/reward_mean": rng.random(), **spent} for step in range(1, steps + 1)]
    (path / "metrics.jsonl").write_text(to_lines(rows))
    specs = [GroupSpec("walk", item, 0, n, tokens, 1.0) for item in range(groups)]
    batch = [Group(spec, tuple(_episode(rng, member < n - 1, turns, tokens) for member in range(n))) for spec in specs]
    text = to_lines(episode_records(0, batch, None))
    for step in range(1, steps + 1):
        (path / "episodes" / f"train-{step:06d}.jsonl").write_text(text.replace('"step": 0,', f'"step": {step},'))
    return path


def _episode(rng, success, turns, tokens):
    def ids(count):
        return tuple(rng.choices(range(256), k=count))

    def call(turn):
        logprobs = tuple(-rng.random() for _ in range(tokens))
        return Call(turn - 1 if turn else None, 0, ids(tokens * 8), ids(tokens), logprobs, 0, 1.0)

    seen = Observation("A corridor goes on to the north. " * 4)
    outcome = Outcome(seen, round(rng.random(), 3) * success, success=success, valid=success)
    spans = tuple(Span(name, 1.7e9 + place, 1.0) for place, name in enumerate(["generating", "stepping"] * turns))
    said = Turn("I go north" if success else "Ich gehe nach SÜDEN", outcome)
    return Episode(ResetResult(seen), tuple(map(call, range(turns))), (said,) * turns, Stop.DONE, spans=spans)


def rewrite(path, line=1, **fields):
    """Change one line of a JSON Lines file."""
    records = [json.loads(text) for text in path.read_text().splitlines()]
    records[line - 1].update(fields)
    path.write_text(to_lines(records))


@contextmanager
def browser(**launch):
    """The system's Chromium, which can look up no name and so reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        lacking("Chromium is not installed")
    with sync_playwright() as playwright:
        options = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        options += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        options += ["--disable-quic", "--no-first-run"]
        with playwright.chromium.launch(executable_path=program, args=options, **launch) as launched:
            yield launched


@contextmanager
def viewing(*places, **variables):
    """The address of `rollmesh view`, which must load neither torch nor Ray, and end cleanly at Ctrl-C."""
    with Command("rollmesh", "view", *places, "--port=0", **variables) as command:
        yield command.wait_until(lambda: re.search(r"viewing [1-9]\d* run\(s\) at ([^\s,]+).*\n", command.output))[1]
        loaded = Path(f"/proc/{command.process.pid}/maps").read_text()
        assert "/pydantic_core/" in loaded  # so this is where a compiled package shows
        assert "/torch/" not in loaded and "/ray/" not in loaded
        command.process.send_signal(signal.SIGINT)
        assert command.status() == 0 and "Traceback" not in command.output


def window(chromium, url, **options):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    context = chromium.new_context(base_url=url, viewport={"width": 1280, "height": 800}, **options)
    context.set_default_timeout(60_000)
    return context


@contextmanager
def watched_page(context, url):
    """No page may log an error, break the content policy or ask another server."""
    troubles = []
    with context.new_page() as page:
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda request: request.url.startswith(url) or troubles.append(request.url))
        yield page
    assert not troubles


def check(page, name):
    """No text has run as a script, and the page fits its window. ROLLMESH_SCREENSHOTS names a folder for pictures."""
    if folder := os.environ.get("ROLLMESH_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")
    assert page.title() != "ran" and page.locator("main script, main [onerror]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def drawn(page, metric):
    """The values of each of a chart's lines."""
    chart = page.locator(f'[data-metric="{metric}"]')
    chart.locator(".scatterlayer .trace").first.wait_for(state="attached")
    return chart.evaluate("chart => chart.data.map(trace => trace.y)")
