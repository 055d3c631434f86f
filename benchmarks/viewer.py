"""How long a run of 100,000 made-up episodes takes to open and to filter, in Chromium.

Run it from the checkout's root, as `python -m benchmarks.viewer`. Each row has a new server and an empty browser cache,
and the run's files are first dropped from the page cache.
"""

import argparse
import contextlib
import io
import json
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.commands import Command
from tests.support.viewing import browser, made_up_run

GROUPS, N = 4, 8
METRICS = ["train/reward_mean", "train/success_rate", *(f"train/other_{number}" for number in range(23))]
LISTED, NONE = "a.row", "text=/No (more )?episodes? match/"
# Playwright cannot look while plotly.js compiles, so the page itself notes when it had painted its first curves.
SKETCHED = "performance.getEntriesByName('sketched')[0].startTime / 1000"
ROWS = {  # the page, and what shows that it is there
    "the overview, to a chart with axes and zoom": ("", ".scatterlayer .trace"),
    "episodes": ("episodes?run=run", LISTED),
    "episodes that failed": ("episodes?run=run&success=false", LISTED),
    "episodes with an invalid action and a text": ("episodes?run=run&trouble=invalid&text=gehe", LISTED),
    "one episode of step 1": ("episode?run=run&step=1", ".sampled span[title]"),
    "all episodes sorted by reward": ("episodes?run=run&order=best", LISTED),
    "a text that no episode holds": ("episodes?run=run&text=nowhere", NONE),
}


def make_run(folder: Path, steps: int) -> None:
    """The last line of its metrics and of its episodes is half written."""
    made_up_run(folder, steps, GROUPS, N, turns=3, tokens=16)
    rng = random.Random(0)
    rows = [{"step": step, **{key: rng.random() for key in METRICS}} for step in range(1, steps + 1)]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for path in folder / "metrics.jsonl", folder / "episodes" / f"train-{steps:06d}.jsonl":
        path.write_bytes((whole := path.read_bytes()) + whole[:300])
    os.sync()


def evict(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(chromium: Any, folder: Path, address: str, sign: str) -> list[float]:
    """Seconds for the command to listen, for the page to show, and for it to show again; then for any bare curves."""
    evict(folder)
    with chromium.new_context(viewport={"width": 1400, "height": 900}) as context:
        page, began = context.new_page(), time.monotonic()
        with Command("rollmesh", "view", folder, "--port=0") as command:
            url = command.wait_until(lambda: re.search(r" at (\S+)\n", command.output))[1]
            seconds, sketched = [time.monotonic() - began], []
            for _ in range(2):
                page.goto("about:blank")
                began = time.monotonic()
                page.goto(f"{url}/{address}", wait_until="commit")
                page.wait_for_selector(sign, state="attached", timeout=120_000)
                seconds.append(time.monotonic() - began)
                sketched += [] if address else [page.evaluate(SKETCHED)]
    return seconds + sketched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    steps, out = -(-parser.parse_args().episodes // (GROUPS * N)), sys.stdout
    with tempfile.TemporaryDirectory() as root, browser() as chromium:
        make_run(folder := Path(root, "run"), steps)
        size = sum(path.stat().st_size for path in folder.rglob("*.jsonl"))
        print(f"{steps * GROUPS * N} episodes in {steps} steps, {size / 1e6:.0f} MB", flush=True)
        for name, (address, sign) in ROWS.items():
            with contextlib.redirect_stdout(io.StringIO()):  # a command prints as it ends
                start, cold, warm, *sketched = measure(chromium, folder, address, sign)
            if sketched:
                print("the overview, to its first curves: {:.2f} s cold, {:.2f} s again".format(*sketched), file=out)
            print(
                f"{name}: {cold:.2f} s cold, {warm:.2f} s again (the command took {start:.2f} s)", file=out, flush=True
            )


if __name__ == "__main__":
    main()
