"""Holds a run folder against what the environment's servers saw. Each check yields what is wrong."""

import asyncio
import json
import time
import zlib
from collections import Counter, defaultdict

from rollmesh import Observation, Outcome
from rollmesh.store.files import read_lines
from tests.support.machine import Driven

TURNS = 2
_REQUESTS = ["reset", *["step"] * TURNS, "score"]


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
        self.episode = f"{seed}-{self.episode}"
        return await super().reset(seed)

    async def step(self, reply):
        return Outcome((await super().step(reply)).observation, pay(reply))

    async def finish(self):
        await super().finish()
        return Outcome(Observation(""), info={"attempt": self.episode})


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
                    self._begun[task, work.episode.partition("-")[0], work.owner].append(work.start)

    def unaccounted(self):
        """Each planned episode is scored or dropped, each attempt is scored or a fault, and the totals agree."""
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
                if len(own) + len(faulty) < max(spec.n, self._attempts(name, spec, own)):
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

    def _attempts(self, name, spec, episodes):
        """How many the servers saw, by the command that scored the group. Evaluations repeat items, and cannot tell."""
        attempts = [self._requests[_named(one).get("attempt")] for one in episodes]
        if not (name.startswith("train") and attempts and all(attempts)):
            return 0
        last = max(requests[-1].start for requests in attempts)  # a later session is a canary's, in an outage
        return sum(start < last for start in self._begun[spec.task, str(spec.item), attempts[0][0].owner])

    def _lines(self, name):
        return read_lines(self._folder / "episodes" / f"{name}.jsonl")


def _named(episode):
    return episode["final"]["info"] if episode["final"] else {}
