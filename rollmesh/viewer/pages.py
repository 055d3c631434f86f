"""What each page shows. A function here returns the variables of the template that has its name."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from rollmesh.types import Stop
from rollmesh.viewer.run import Batch, RunView
from rollmesh.viewer.search import Query, search
from rollmesh.viewer.timing import Axis, Fleet
from rollmesh.viewer.tokens import decode_calls, tokenizer_of
from rollmesh.web.server import Refusal

Params = Mapping[str, str]
Page = dict[str, Any]


class Where(BaseModel):
    side: Literal["train", "eval"] | None = None
    step: int | None = None
    group: int = 0
    line: int = 1

    def batch(self, run: RunView) -> Batch:
        """Of those that fit, the latest."""
        for batch in reversed(run.batches):
            if self.side in (None, batch.side) and self.step in (None, batch.step):
                return batch
        at = "yet" if self.step is None else f"at step {self.step}"
        raise Refusal(404, "no_episodes", f"{run.name} has no episodes {at}")


def overview(run: RunView, _: Params) -> Page:
    return {"live": True}


def episodes(run: RunView, params: Params) -> Page:
    query = Query.model_validate(params)
    found = search(run, query)
    filters = query.model_dump(exclude_defaults=True, exclude={"skip"})
    # The next page stays with the steps that this one saw, or a live run's new ones would shift it.
    more = {"last": run.batches[-1].step, **filters, "skip": found.more} if found.more else None
    return {"query": query, "found": found, "filters": filters, "more": more, "stops": list(Stop)}


def episode(run: RunView, params: Params) -> Page:
    where = Where.model_validate(params)
    entries = run.entries(batch := where.batch(run))
    _, shown = next(run.episodes(batch, [entry for entry in entries if entry.line == where.line]), (0, None))
    if not shown:
        raise Refusal(404, "no_episode", f"line {where.line} of episodes/{batch.file} is missing or damaged")
    tokenizer = tokenizer_of(run)
    return {
        "batch": batch,
        "line": where.line,
        "episode": shown,
        "siblings": [entry for entry in entries if entry.head.group == shown.group],
        "neighbours": _neighbours([entry.line for entry in entries], where.line),
        "calls": decode_calls(run, batch, shown, tokenizer),
        "decoded": tokenizer is not None,
        "axis": Axis.over(shown.spans),
    }


def group(run: RunView, params: Params) -> Page:
    where = Where.model_validate(params)
    entries = run.entries(batch := where.batch(run))
    members = list(run.episodes(batch, [entry for entry in entries if entry.head.group == where.group]))
    faults = [fault for fault in run.faults(batch) if fault.group == where.group]
    if not (members or faults):
        raise Refusal(404, "no_group", f"episodes/{batch.file} has no group {where.group}")
    groups = sorted({entry.head.group for entry in entries} | {fault.group for fault in run.faults(batch)})
    return {
        "batch": batch,
        "first": members[0][1] if members else faults[0],
        "members": sorted(members, key=lambda member: -member[1].reward),
        "faults": [(batch, fault) for fault in faults],
        "neighbours": _neighbours(groups, where.group),
    }


def timeline(run: RunView, params: Params) -> Page:
    batch = Where.model_validate(params).batch(run)
    attempts = run.attempts(batch, run.entries(batch))
    lanes = sorted(
        (attempt for attempt in attempts if attempt[1].spans), key=lambda one: (one[1].group, one[1].spans[0].start)
    )
    spans = [span for _, attempt in lanes for span in attempt.spans]
    neighbours = _neighbours(run.batches, batch)
    return {"batch": batch, "lanes": lanes, "spans": spans, "axis": Axis.over(spans), "neighbours": neighbours}


def machines(run: RunView, params: Params) -> Page:
    return {"fleet": Fleet.of(run, Where.model_validate(params).step), "live": True}


def config(run: RunView, _: Params) -> Page:
    sections: dict[str, list[tuple[str, Any]]] = {}
    for key, value in run.settings.items():
        sections.setdefault(key.partition(".")[0], []).append((key, value))
    return {"sections": sections}


def compare(runs: Sequence[RunView]) -> Page:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    rows = {key: [json.dumps(run.settings[key]) if key in run.settings else "" for run in runs] for key in keys}
    return {"runs": runs, "differences": {key: row for key, row in rows.items() if len(set(row)) > 1}, "live": True}


OF_A_RUN = (overview, episodes, episode, group, timeline, machines, config)


def _neighbours(all: Sequence[Any], one: Any) -> tuple[Any, Any]:
    place = all.index(one)
    return all[place - 1] if place else None, all[place + 1] if place + 1 < len(all) else None
