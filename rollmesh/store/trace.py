"""One trace of a run in Chrome's JSON format, from the events of its processes and the phases of its episodes."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from rollmesh.errors import InputError
from rollmesh.store.files import read_lines
from rollmesh.store.s3.download import fetch


@dataclass
class _Slice:
    """Times are in microseconds. `parts` are drawn inside it."""

    name: str
    start: int
    end: int
    details: dict[str, Any]
    parts: list["_Slice"] = field(default_factory=list)


def write_trace(run: Path, out: TextIO, steps: range | None = None) -> int:
    """Returns the number of slices. With `steps`, it covers only the time that those and their episodes took."""
    fetch(run / "traces")
    fetch(run / "episodes")
    processes: dict[str, list[_Slice]] = defaultdict(list)
    try:
        phases = list(_events(run / "traces" / "driver.jsonl"))
        own = [pair for pair in phases if steps is None or pair[1].details["step"] in steps]
        own += _episodes(run / "episodes", steps)  # with staleness, they are played before their step begins
        begin = min((event.start for _, event in own), default=0) if steps is not None else 0
        end = max((event.end for _, event in own), default=0) if steps is not None else float("inf")
        for source in (own, _events(run / "traces" / "parts.jsonl")):
            for process, one in source:
                if one.start <= end and one.end >= begin:
                    processes[process].append(one)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{run} holds a damaged trace event or episode ({type(error).__name__}: {error})") from None

    origin = min((piece.start for slices in processes.values() for piece in slices), default=0)
    out.write(f'{{"displayTimeUnit": "ms", "otherData": {{"epoch_microseconds": {origin}}}, "traceEvents": [')
    for number, event in enumerate(_drawn(processes, origin)):
        out.write(("," if number else "") + "\n" + json.dumps(event))
    out.write("\n]}\n")
    return sum(1 + len(piece.parts) for slices in processes.values() for piece in slices)


def _events(path: Path) -> Iterator[tuple[str, _Slice]]:
    for event in read_lines(path, skip_damaged=True):
        process = event.get("process") or f"driver ({event['pid']})"
        yield process, _Slice(event["name"], int(event["ts"]), int(event["ts"] + event["dur"]), event["args"])


def _episodes(folder: Path, steps: range | None) -> Iterator[tuple[str, _Slice]]:
    for path in sorted(folder.glob("*-[0-9]*.jsonl")):
        if steps is not None and int(path.stem.rpartition("-")[2]) not in steps:
            continue
        for record in read_lines(path):
            parts: list[_Slice] = []
            for span in record.get("spans", ()):
                # Rounding, or a clock that was set back, must not make neighbours overlap.
                start = max(round(span["start"] * 1e6), parts[-1].end if parts else 0)
                parts.append(_Slice(span["name"], start, start + round(span["seconds"] * 1e6), {}))
            if parts:
                details = {key: record[key] for key in _DETAILS if key in record}
                name = f"{'fault' if 'message' in record else 'episode'} of {record['task']}"
                yield "episodes", _Slice(name, parts[0].start, parts[-1].end, details, parts)
                if record.get("machine"):
                    yield f"machine {record['machine']}", _Slice(name, parts[0].end, parts[-1].end, details)


_DETAILS = "step", "group", "item", "reward", "stop", "machine", "message"


def _drawn(processes: dict[str, list[_Slice]], origin: int) -> Iterator[dict[str, Any]]:
    """Each process gets a new id, since those of different hosts and restarts may be the same."""
    for pid, (process, slices) in enumerate(processes.items(), 1):
        yield {"name": "process_name", "ph": "M", "pid": pid, "tid": 0, "args": {"name": process}}
        yield {"name": "process_sort_index", "ph": "M", "pid": pid, "tid": 0, "args": {"sort_index": pid}}
        for lane, whole in _in_lanes(slices):
            for event in (whole, *whole.parts):
                times = {"ts": event.start - origin, "dur": event.end - event.start}
                yield {"name": event.name, "ph": "X", **times, "pid": pid, "tid": lane, "args": event.details}


def _in_lanes(slices: Iterable[_Slice]) -> Iterator[tuple[int, _Slice]]:
    """Perfetto drops slices that overlap in one thread without nesting, so those that run at once get a lane each."""
    free: list[int] = []
    busy: list[tuple[int, int]] = []
    for one in sorted(slices, key=lambda one: one.start):
        while busy and busy[0][0] <= one.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy) + 1
        heapq.heappush(busy, (one.end, lane))
        yield lane, one
