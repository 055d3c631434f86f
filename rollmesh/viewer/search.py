"""A page of the episodes that pass some filters. It reads only as far as it must, so no index has to be kept."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import BinaryIO, Literal

from pydantic import BaseModel, Field

from rollmesh.viewer.records import Head, StoredEpisode, parse
from rollmesh.viewer.run import Batch, Entry, RunView

PAGE = 50
SECONDS = 1.0
"""After this a search answers with what it has, and says where to go on."""
_SIGNS = {"invalid": b'"valid": false', "cut": b'"cut": true'}


class Query(BaseModel):
    """`first` and `last` are steps, `low` and `high` rewards. `skip` counts episodes that have been looked at."""

    side: Literal["train", "eval"] | None = None
    first: int | None = None
    last: int | None = None
    task: str | None = None
    item: int | None = None
    machine: str | None = None
    stop: str | None = None
    success: bool | None = None
    low: float | None = None
    high: float | None = None
    trouble: Literal["invalid", "cut"] | None = None
    text: str = ""
    order: Literal["newest", "oldest", "best", "worst"] = "newest"
    skip: int = Field(0, ge=0, lt=2**31)

    def takes(self, batch: Batch) -> bool:
        return self.side in (None, batch.side) and _within(batch.step, self.first, self.last)

    def admits(self, head: Head) -> bool:
        return (
            self.item in (None, head.item)
            and self.machine in (None, head.machine)
            and self.stop in (None, head.stop)
            and self.success in (None, head.success)
            and self.task in (None, head.task)
            and _within(head.reward, self.low, self.high)
        )

    def matches(self, episode: StoredEpisode) -> bool:
        if self.trouble and not getattr(episode, self.trouble):
            return False
        turns = [*episode.turns, *filter(None, [episode.final])]
        texts = [episode.observation or "", *(text for turn in turns for text in (turn.reply, turn.observation))]
        texts += [message.content for turn in turns if turn.request for message in turn.request.messages]
        texts += [message.content for message in episode.earlier]
        texts += [message.content for turn in turns for message in turn.earlier]
        return any(self.text.lower() in text.lower() for text in texts)


@dataclass
class Found:
    """`more` is the `skip` of the next page. `paused` is where a search that ran out of time had got to."""

    rows: list[tuple[Batch, int, StoredEpisode]] = field(default_factory=list)
    more: int | None = None
    paused: Batch | None = None


def search(run: RunView, query: Query) -> Found:
    found, deadline = Found(), None
    # Most lines fail on their bytes, which spares parsing them. JSON's escapes hide the case of all but ASCII.
    sign = _SIGNS.get(query.trouble or "", b"")
    words = json.dumps(query.text.lower())[1:-1].encode() if query.text.isascii() else b"\\u"
    with _Lines(run) as lines:
        for place, (batch, entry) in enumerate(itertools.islice(_ordered(run, query), query.skip, None), query.skip):
            if deadline is None:  # counted from here, so that every page gets somewhere
                deadline = time.monotonic() + SECONDS
            elif time.monotonic() > deadline:
                return Found(found.rows, place, batch)
            if not query.admits(entry.head):
                continue
            line = lines.read(batch, entry)
            promising = sign in line and (not words or words in line.lower())
            if promising and (episode := parse(StoredEpisode, line)) and query.matches(episode):
                if len(found.rows) == PAGE:
                    return Found(found.rows, place)
                found.rows.append((batch, entry.line, episode))
    return found


def _ordered(run: RunView, query: Query) -> Iterator[tuple[Batch, Entry]]:
    batches = filter(query.takes, run.batches if query.order == "oldest" else reversed(run.batches))
    entries = ((batch, entry) for batch in batches for entry in run.entries(batch))
    if query.order in ("best", "worst"):
        return iter(sorted(entries, key=lambda pair: pair[1].head.reward, reverse=query.order == "best"))
    return entries


class _Lines(ExitStack):
    """Keeps the file that it last read from open."""

    def __init__(self, run: RunView) -> None:
        super().__init__()
        self._run = run
        self._open: tuple[Batch, BinaryIO] | None = None

    def read(self, batch: Batch, entry: Entry) -> bytes:
        with suppress(OSError):  # a run that resumes deletes the steps that it will do again
            if not self._open or self._open[0] != batch:
                self.close()
                self._open = None
                self._open = batch, self.enter_context(self._run.store.open(batch.file))
            self._open[1].seek(entry.offset)
            return self._open[1].read(entry.length)
        return b""


def _within(value: float, low: float | None, high: float | None) -> bool:
    return (low is None or value >= low) and (high is None or value <= high)
