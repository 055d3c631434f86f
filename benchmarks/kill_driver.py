"""Kills a run's driver again and again, and compares what the same command then makes with an unbroken run.

Run it from the checkout's root, as `python -m benchmarks.kill_driver [KEY=VALUE]...`. It exits with 1 on a difference.
`engine.deterministic=false` is a control: the tasks stay the same, and the tensors do not. With `--tasks-only` that
passes, and allows `rollout.max_staleness`.
"""

import argparse
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.report import add_time_limit, enclose, reported, say
from rollmesh.store.files import read_lines
from tests.support.commands import Cluster, Command, summary_of
from tests.support.models import make_model
from tests.support.repeats import content, differences, last_checkpoint, not_resumed, saving

AIMS = "saving", "starting", "training", "saving", "starting"
MOST_STEPS = 5
"""Before a kill is aimed. One that is aimed at a save waits for the next."""
STEPS_A_KILL = 10
AT_ONCE = 3
MOST_SECONDS = 1800
SETTINGS = [
    f"tasks.parity={{env: tests.support.repeats:Dawdling, max_turns: 2, max_concurrent: {AT_ONCE}}}",
    "rollout={n: 4, groups: 2, max_tokens: 4}",
    "engine={name: transformers, deterministic: true, cache_gib: 0.05}",
    "optim={lr: 1.0e-3, warmup_steps: 4, decay: cosine}",
    "algorithm.minibatches=2",
    "eval={every: 3, episodes: 4}",
    "run.save_every=10",
    "run.keep_best=false",
]


class Killer:
    """Picks its moments by how long each phase took in the `unbroken` run."""

    def __init__(self, folder: Path, unbroken: Path, start_seconds: float, seed: int) -> None:
        self._folder, self._start_seconds, self._random = folder, start_seconds, random.Random(seed)
        events = read_lines(unbroken / "traces" / "driver.jsonl")
        self._save_seconds = min(event["dur"] for event in events if event["name"] == "save") / 1e6
        self._step_seconds = min(row["time/step"] for row in read_lines(unbroken / "metrics.jsonl")[1:])

    def aims(self, count: int) -> list[str]:
        return self._random.sample([AIMS[index % len(AIMS)] for index in range(count)], count)

    def kill(self, command: Command, aim: str) -> str:
        """Returns the phase that it really hit."""
        share, steps = self._random.random(), self._random.randint(1, MOST_STEPS)
        if aim != "starting":
            command.wait_to_say("Learner ready")
            command.spin_until(lambda: command.output.count("\nstep ") >= steps)
        if aim == "saving":
            command.spin_until(lambda: saving(self._folder))
        seconds = {"starting": self._start_seconds, "training": 3 * self._step_seconds, "saving": self._save_seconds}
        time.sleep(share * seconds[aim])
        command.process.kill()
        assert command.status() == -signal.SIGKILL, f"the run ended by itself:\n{command.output}"
        return "starting" if "\nstep " not in command.output else "saving" if saving(self._folder) else "training"


def violations(root: Path, cluster: Cluster, options: argparse.Namespace) -> Iterator[str]:
    unbroken, broken, steps = root / "unbroken", root / "broken", STEPS_A_KILL * options.kills
    settings = [*SETTINGS, f"model.path={make_model(root / 'model')}", f"run.steps={steps}", *options.settings]
    began = time.monotonic()
    with cluster.train(*settings, f"run.dir={unbroken}", f"run.keep={steps}", TALLY=f"{root}/needed") as command:
        command.wait_to_say("Learner ready")
        start_seconds = time.monotonic() - began
        assert command.process.wait(MOST_SECONDS) == 0, command.output
    expected, killer, hits = content(unbroken), Killer(broken, unbroken, start_seconds, options.seed), Counter()
    saved, resumes, wasted = None, 0, 0

    def unlike(found: Mapping[tuple[str, str], Any]) -> list[str]:
        return differences({key: found[key] for key in found if key[0] == "tasks" or not options.tasks_only}, expected)

    for number, aim in enumerate(killer.aims(options.kills), 1):
        with cluster.train(*settings, f"run.dir={broken}", TALLY=f"{root}/begun") as command:
            hit = killer.kill(command, aim)
            if "joining Ray" in command.output:  # else it was killed before it could say
                resumes += bool(saved)
                yield from not_resumed(command.output, saved)
        hits[hit] += 1
        cluster.wait_until_clean()
        if (lost := (_tally(root, "begun") - _finished(broken)) - wasted) > AT_ONCE:
            yield f"kill {number} cost {lost} episodes, and at most {AT_ONCE} were under way"
        wasted += lost
        saved = last_checkpoint(broken)
        say(f"kill {number:2}: while {hit:8}  steps recorded {max(_steps(broken), default=0):2}  checkpoint {saved}")
        yield from (f"after kill {number}, {one}" for one in unlike(content(broken))[:1])
        if time.monotonic() > options.deadline:
            break

    with cluster.train(*settings, f"run.dir={broken}", TALLY=f"{root}/begun") as command:
        assert command.process.wait(MOST_SECONDS) == 0, command.output
        resumes += bool(saved)
        yield from not_resumed(command.output, saved)
    cluster.wait_until_clean()
    found, last = content(broken), ("tensors", f"step-{steps:06d}")
    same = Counter(kind for kind, name in found if found[kind, name] == expected.get((kind, name)))
    batches = sum(kind == "tasks" for kind, _ in expected)
    equal = sum(digest == found[last][name] for name, digest in expected[last].items())
    say(f"\n{hits.total()} kills: {', '.join(f'{count} while {hit}' for hit, count in sorted(hits.items()))}")
    say(f"{resumes} starts resumed from the last checkpoint")
    say(f"of {batches} batches, {same['tasks']} have the unbroken run's tasks and {same['samples']} its samples")
    say(
        f"after {steps} steps, {equal} of {len(expected[last])} tensors are equal bit for bit, the optimizer's included"
    )
    again = _tally(root, "begun") - _tally(root, "needed")
    say(f"{again} episodes were begun again, beside the run's {_tally(root, 'needed')}; {wasted} had been under way")
    if again > wasted:
        yield "a finished episode was played again"
    yield from unlike(found)[:5]
    if same["tasks"] != batches or _steps(broken) != list(range(steps + 1)):
        yield "a step is missing or recorded twice"
    if summary_of(broken)["episodes"] != summary_of(unbroken)["episodes"]:
        yield "summary.json counts other episodes"
    if not (hits["saving"] and resumes):
        yield "no kill hit a save, or none came after one"
    yield from (f"{path} was left" for path in [*broken.glob("checkpoints/.*"), *broken.rglob("*.partial")])


def _tally(root: Path, name: str) -> int:
    return (root / name).stat().st_size if (root / name).exists() else 0


def _finished(folder: Path) -> int:
    """The episodes that the folder has, in its results or only in its log."""
    logged = Counter[str]()
    for path in folder.glob("episode-log/*"):
        logged[path.name.partition(".")[0]] += sum("episode" in line for line in read_lines(path))
    stored = {path.stem: len(read_lines(path)) for path in folder.glob("episodes/[te]*.jsonl")}
    return (logged | Counter(stored)).total()


def _steps(folder: Path) -> list[int]:
    return [row["step"] for row in read_lines(folder / "metrics.jsonl")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for both runs")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks-only", action="store_true", help="compare neither samples nor tensors")
    add_time_limit(parser)
    options = parser.parse_args()
    enclose("benchmarks.kill_driver")
    with reported("kill-driver-") as folder, Cluster().started(cpus=1) as cluster:
        found = list(violations(folder, cluster, options))
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
