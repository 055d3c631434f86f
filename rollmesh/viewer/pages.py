"""What each page shows. A function here returns the variables of the template that has its name."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import parse_qsl, urlencode

from pydantic import BaseModel

from rollmesh.types import Stop
from rollmesh.viewer.logs import logs_of, traceback_of
from rollmesh.viewer.markup import link
from rollmesh.viewer.run import Batch, RunView
from rollmesh.viewer.search import Place, Query, beside, search
from rollmesh.viewer.timing import Axis, Fleet
from rollmesh.viewer.tokens import decode_calls, tokenizer_of
from rollmesh.viewer.transcript import share_an_opening
from rollmesh.web.server import Refusal

Params = Mapping[str, str]
Page = dict[str, Any]
GLANCE = 0.1
"""Seconds that a page looks for a neighbour in the list. Beyond that, its arrow looks when it is used."""


class Where(BaseModel):
    """With `seek`, the page is that of the list's nearest match in that direction."""

    side: Literal["train", "eval"] | None = None
    step: int | None = None
    group: int = 0
    line: int = 1
    seek: Literal["prev", "next"] | None = None

    def batch(self, run: RunView) -> Batch:
        """Of those that fit, the latest."""
        for batch in reversed(run.batches):
            if self.side in (None, batch.side) and self.step in (None, batch.step):
                return batch
        at = "yet" if self.step is None else f"at step {self.step}"
        raise Refusal(404, "no_episodes", f"{run.name} has no episodes {at}")

    def nearest_batch(self, run: RunView) -> Batch:
        """The step counts for more than the side, since most steps have no evaluation."""
        if (step := self.step) is None or not run.batches:
            return self.batch(run)
        return min(reversed(run.batches), key=lambda batch: (abs(batch.step - step), batch.side != self.side))


def kept_list(params: Params) -> Page:
    """What every page of a run hands on, so that its Episodes tab leads back to the list that the reader left."""
    return _keeping(_list_of(params))


def overview(run: RunView, _: Params) -> Page:
    return {"live": True, "traceback": traceback_of(run), "logs": logs_of(run) if run.status == "failed" else []}


def episodes(run: RunView, params: Params) -> Page:
    query = Query.model_validate(params)
    found, backwards = search(run, query), bool(query.before)
    behind = None  # the row from which the reader can turn round
    if found.rows and (query.after or query.before or query.skip):
        batch, line, _ = found.rows[-1 if backwards else 0]
        behind = Place(batch, line)
        with suppress(TimeoutError):
            behind = behind if beside(run, query, behind, not backwards, GLANCE) else None
    before, after = (found.more, behind) if backwards else (behind, found.more)
    arrows = [
        before and link("episodes", run, **query.filters, before=str(before)),
        after and link("episodes", run, **query.filters, after=str(after)),
    ]
    return {"query": query, "found": found, "arrows": arrows, "stops": list(Stop)} | _keeping(query)


def episode(run: RunView, params: Params) -> Page:
    where, query = Where.model_validate(params), _list_of(params)
    where = _sought(run, query, where, Place(where.batch(run), where.line))
    entries = run.entries(batch := where.batch(run))
    _, shown = next(run.episodes(batch, [entry for entry in entries if entry.line == where.line]), (0, None))
    if not shown:
        raise Refusal(404, "no_episode", f"line {where.line} of episodes/{batch.file} is missing or damaged")
    tokenizer = tokenizer_of(run)
    return {
        "batch": batch,
        "line": where.line,
        "pinned": {"side": batch.side, "step": batch.step, "line": where.line},
        "episode": shown,
        "siblings": [entry for entry in entries if entry.head.group == shown.group],
        "arrows": _arrows(run, params, query, where, Place(batch, where.line)),
        "calls": decode_calls(run, batch, shown, tokenizer),
        "decoded": tokenizer is not None,
        "axis": Axis.over(shown.spans),
    }


def group(run: RunView, params: Params) -> Page:
    where, query = Where.model_validate(params), _list_of(params)
    if query.order in ("best", "worst"):  # which would scatter a group's members
        query = query.model_copy(update={"order": "newest"})
    where = _sought(run, query, where, _place_of_group(run, where), where.group)
    entries = run.entries(batch := where.batch(run))
    members = list(run.episodes(batch, [entry for entry in entries if entry.head.group == where.group]))
    faults = [fault for fault in run.faults(batch) if fault.group == where.group]
    if not (members or faults):
        raise Refusal(404, "no_group", f"episodes/{batch.file} has no group {where.group}")
    if query.narrows and members:
        arrows = _arrows(run, params, query, where, _place_of_group(run, where), where.group)
    else:  # so that a group which has only faults is reached too
        groups = sorted({entry.head.group for entry in entries} | {fault.group for fault in run.faults(batch)})
        arrows = [
            None if number is None else link("group", run, batch, group=number, list=params.get("list"))
            for number in _neighbours(groups, where.group)
        ]
    return {
        "batch": batch,
        "pinned": {"side": batch.side, "step": batch.step, "group": where.group},
        "first": members[0][1] if members else faults[0],
        "members": sorted(members, key=lambda member: -member[1].reward),
        "one_opening": share_an_opening([member for _, member in members]),
        "faults": [(batch, fault) for fault in faults],
        "arrows": arrows,
    }


def timeline(run: RunView, params: Params) -> Page:
    where = Where.model_validate(params)
    batch = where.nearest_batch(run)
    attempts = run.attempts(batch, run.entries(batch))
    lanes = sorted(
        (attempt for attempt in attempts if attempt[1].spans), key=lambda one: (one[1].group, one[1].spans[0].start)
    )
    spans = [span for _, attempt in lanes for span in attempt.spans]
    return {
        "batch": batch,
        "pinned": {"side": batch.side, "step": batch.step},
        "missing": None if where.step == batch.step else where.step,
        "lanes": lanes,
        "spans": spans,
        "axis": Axis.over(spans),
        "neighbours": _neighbours(run.batches, batch),
    }


def machines(run: RunView, params: Params) -> Page:
    return {"fleet": Fleet.of(run, Where.model_validate(params).step), "live": True}


def logs(run: RunView, _: Params) -> Page:
    return {"traceback": traceback_of(run), "logs": logs_of(run)}


def config(run: RunView, _: Params) -> Page:
    sections: dict[str, list[tuple[str, Any]]] = {}
    for key, value in run.settings.items():
        sections.setdefault(key.partition(".")[0], []).append((key, value))
    return {"sections": sections}


def compare(runs: Sequence[RunView]) -> Page:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    rows = {key: [json.dumps(run.settings[key]) if key in run.settings else "" for run in runs] for key in keys}
    return {"runs": runs, "differences": {key: row for key, row in rows.items() if len(set(row)) > 1}, "live": True}


OF_A_RUN = (overview, episodes, episode, group, timeline, machines, logs, config)


def _list_of(params: Params) -> Query:
    return Query.model_validate(dict(parse_qsl(params.get("list", ""))))


def _keeping(query: Query) -> Page:
    listed = query.model_dump(exclude_defaults=True)
    return {"listed": listed, "kept": urlencode(listed, errors="replace") or None, "filtered": query.narrows}


def _place_of_group(run: RunView, where: Where) -> Place:
    entries = run.entries(batch := where.batch(run))
    return Place(batch, next((entry.line for entry in entries if entry.head.group == where.group), 0))


def _sought(run: RunView, query: Query, where: Where, place: Place, group: int | None = None) -> Where:
    """Where a `seek` from `place` leads. If nothing matches that way, the page stays."""
    if not (where.seek and (match := beside(run, query, place, where.seek == "prev", math.inf, group))):
        return where
    (batch, line), found = match
    return Where.model_validate({"side": batch.side, "step": batch.step, "line": line, "group": found.group})


def _arrows(
    run: RunView, params: Params, query: Query, where: Where, place: Place, group: int | None = None
) -> list[str | None]:
    """The addresses of the list's episodes before and after `place`; or, given its `group`, of their groups."""

    def address(batch: Batch, line: int, its_group: int | None, seek: str | None = None) -> str:
        if group is None:
            return link("episode", run, batch, line=line, seek=seek, list=params.get("list"))
        return link("group", run, batch, group=its_group, seek=seek, list=params.get("list"))

    def arrow(way: str) -> str | None:
        try:
            match = None if way == where.seek else beside(run, query, place, way == "prev", GLANCE, group)
        except TimeoutError:
            return address(place.batch, place.line, group, way)
        return address(match[0].batch, match[0].line, match[1].group) if match else None

    return [arrow("prev"), arrow("next")]


def _neighbours(all: Sequence[Any], one: Any) -> tuple[Any, Any]:
    place = all.index(one)
    return all[place - 1] if place else None, all[place + 1] if place + 1 < len(all) else None
