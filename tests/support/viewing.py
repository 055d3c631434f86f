"""A small desktop whose runs show all that the viewer can; made-up run folders; and a browser."""

import asyncio
import json
import random
import shutil
import zlib
from contextlib import contextmanager

from PIL import Image, ImageDraw

from rollmesh import Env, EnvFault, Observation, Outcome
from rollmesh.harness.guard import GuardedEnv
from rollmesh.store.episodes import episode_records
from rollmesh.store.files import FORMAT, to_json, to_lines
from rollmesh.types import Call, Episode, Group, GroupSpec, ResetResult, Span, Stop, Turn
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
    rows = [{"step": step, "train/reward_mean": rng.random()} for step in range(1, steps + 1)]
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
def browser():
    """The system's Chromium, which can look up no name and so reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        lacking("Chromium is not installed")
    with sync_playwright() as playwright:
        options = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        options += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        options += ["--disable-quic", "--no-first-run"]
        with playwright.chromium.launch(executable_path=program, args=options) as launched:
            yield launched
