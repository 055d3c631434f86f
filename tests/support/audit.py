"""Holds a run folder against what the environment's servers saw. Each check yields what is wrong."""

import asyncio
import json
import re
import threading
import time
import zlib
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress

from rollmesh import Observation, Outcome
from rollmesh.store.files import read_lines
from tests.support.machine import Driven

TURNS = 2
_REQUESTS = ["reset", *["step"] * TURNS, "score"]
_QUIET_SECONDS = 10
"""That an attempt may go without a request, before the run knows that it has failed."""


def pay(reply):
    return 1 + zlib.crc32(reply.encode()) % 8 / 8


class Witnessed(Driven):
    """Names its attempt both to the server and in its score. Told "hang" or "block", it never answers."""

    async def send(self, operation):
        await super().send(operation)
        print(self.episode, operation, flush=True)  # environments print, and their log may be on a full disk
        if self.told == "block":
            time.sleep(3600)
        if self.told == "hang":
            await asyncio.sleep(3600)

    async def reset(self, seed):
        side = "eval" if self.training_progress.evaluating else "train"
        self.episode = f"{side}-{self.training_progress.step:06d}-{seed}-{self.episode}"
        return await super().reset(seed)

    async def step(self, reply):
        return Outcome((await super().step(reply)).observation, pay(reply))

    async def finish(self):
        await super().finish()
        return Outcome(Observation(""), info={"attempt": self.episode})


class LogWatcher:
    """`seen` has each attempt that has stood in a run's episode log, and when it was first found there."""

    def __init__(self, folder):
        self._folder, self.seen = folder, {}

    @contextmanager
    def watching(self):
        ended = threading.Event()

        def keep_looking():
            while not ended.wait(0.2):
                self.look()

        (thread := threading.Thread(target=keep_looking)).start()
        try:
            yield self
        finally:
            ended.set()
            thread.join()
            self.look()

    def look(self):
        for path in self._folder.glob("episode-log/*"):
            with suppress(FileNotFoundError):
                for attempt in re.findall(r'"attempt":"([\w-]+)".*\n', path.read_text()):
                    self.seen.setdefault(attempt, time.monotonic())


class Audit:
    """`logs` has the requests that each task's servers saw. `struck` names attempts that a fault has hit."""

    def __init__(self, folder, schedule, logs, struck=()):
        self._folder, self._schedule, self._struck = folder, schedule, set(struck)
        self.rows = read_lines(folder / "metrics.jsonl")
        self._requests, self._begun = defaultdict(list), defaultdict(list)
        for task, log in logs.items():
            for work in log:
                self._requests[work.episode].append(work)
                if work.operation == "reset":
                    self._begun[task, work.episode.rpartition("-")[0]].append(work.episode)

    def unaccounted(self, cut_off=()):
        """Each planned episode is scored or dropped, each attempt is scored or a fault, and the totals agree.

        An attempt whose Collector was lost is neither. `cut_off` are the spans of time in which that happened.
        """
        if [row["step"] for row in self.rows if row["step"]] != list(range(1, self._schedule.steps + 1)):
            yield "metrics.jsonl does not have one row for each step"
        totals = Counter()
        for name, specs, counted in self._batches():
            episodes, faults = self._lines(name), self._lines(f"faults-{name}")
            found = {"episodes": len(episodes), "faults": len(faults)}
            found["dropped"] = sum(spec.n for spec in specs) - len(episodes)
            if found != counted:
                yield f"{name}: the files hold {found}, and the metrics count {counted}"
            totals.update(found | ({} if name.startswith("train") else {"episodes": 0}))
            for number, spec in enumerate(specs):
                own, faulty = ([one for one in lines if one["group"] == number] for lines in (episodes, faults))
                if len(own) > spec.n or any((one["task"], one["item"]) != (spec.task, spec.item) for one in own):
                    yield f"{name}: group {number} is not the one that was planned"
                if len(own) + len(faulty) < max(spec.n, self._attempts(name, spec, cut_off)):
                    yield f"{name}: group {number} had attempts that were neither scored nor recorded as faults"
        summary = json.loads((self._folder / "summary.json").read_text())
        yield from (f"summary.json has {summary[key]} {key}, not {n}" for key, n in totals.items() if summary[key] != n)

    def scored_faults(self):
        """Each score is that of one whole, undisturbed attempt."""
        seen = set()
        for name, _, _ in self._batches():
            for episode in self._lines(name):
                attempt = _named(episode).get("attempt")
                if attempt in self._struck or [work.operation for work in self._requests[attempt]] != _REQUESTS:
                    yield f"{name}: attempt {attempt} was scored, and did not run its course"
                elif attempt in seen:
                    yield f"{name}: attempt {attempt} was scored twice"
                elif episode["reward"] != sum(pay(turn["reply"]) for turn in episode["turns"]):
                    yield f"{name}: attempt {attempt} did not earn {episode['reward']}"
                seen.add(attempt)

    def played_again(self, logged):
        """All that was `logged` counts in the end, and no server saw an attempt begin in a complete group."""
        scored = {_named(episode).get("attempt") for name, _, _ in self._batches() for episode in self._lines(name)}
        yield from (f"attempt {attempt} was logged, and then left out" for attempt in logged.keys() - scored)
        for name, specs, _ in self._batches():
            for spec in specs:
                attempts = self._begun[spec.task, f"{name}-{spec.item}"]
                for attempt in attempts:
                    start = self._requests[attempt][0].start
                    if sum(logged.get(other, start) < start for other in attempts) >= spec.n:
                        yield f"attempt {attempt} played again what had been logged"

    def unrecorded(self, logged):
        """The attempts that their server saw to the end, and that the run never had. Those of no batch are canaries."""
        ended = {name for name, own in self._requests.items() if [work.operation for work in own] == _REQUESTS}
        return {name for name in ended - logged.keys() if not name.startswith("train-000000")}

    def litter(self):
        for pattern in ("checkpoints/.*", "**/*.partial"):
            yield from (f"{path} was left" for path in self._folder.glob(pattern))

    def _batches(self):
        for row in self.rows:
            sides = {"train": ("rollout/", self._schedule.training(row["step"]))} if row["step"] else {}
            if any(key.startswith("eval/") for key in row):
                sides["eval"] = "eval/", self._schedule.evaluation()
            for side, (prefix, specs) in sides.items():
                counted = {
                    kind: sum(n for key, n in row.items() if key.startswith(prefix) and key.endswith(f"/{kind}"))
                    for kind in ("episodes", "faults", "dropped")
                }
                yield f"{side}-{row['step']:06d}", specs, counted

    def _attempts(self, name, spec, cut_off):
        """How many the servers saw, less those that may have been under way when a Collector was lost."""
        begun = [self._requests[attempt] for attempt in self._begun[spec.task, f"{name}-{spec.item}"]]
        return sum(
            not any(own[0].start < end and own[-1].start > start - _QUIET_SECONDS for start, end in cut_off)
            for own in begun
        )

    def _lines(self, name):
        return read_lines(self._folder / "episodes" / f"{name}.jsonl")


def _named(episode):
    return episode["final"]["info"] if episode["final"] else {}
