"""A page of the episodes that pass some filters. It reads only as far as it must, so no index has to be kept."""

import itertools
import json
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

from pydantic import BaseModel, Field

from rollmesh.viewer.records import Head, StoredEpisode, parse
from rollmesh.viewer.run import Batch, Entry, RunView

PAGE = 50
SECONDS = 1.0
"""After this a search answers with what it has, and says where to go on."""
_SIGNS = {"invalid": b'"valid": false', "cut": b'"cut": true'}
_PlaceText = Annotated[str, Field(pattern=r"^(train|eval)-[0-9]{1,18}-[0-9]{1,18}$")]


class Place(NamedTuple):
    """Where an episode is stored. Unlike a count of rows, it stays true while a live run adds steps."""

    batch: Batch
    line: int

    @classmethod
    def of(cls, text: str) -> "Place":
        side, step, line = text.split("-")
        return cls(Batch(int(step), side == "eval"), int(line))

    def __str__(self) -> str:
        return f"{self.batch.side}-{self.batch.step}-{self.line}"


class Query(BaseModel):
    """`first` and `last` are steps, `low` and `high` rewards.

    The page starts `after` a place or ends `before` one, and passes over `skip` episodes first.
    """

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
    after: _PlaceText | None = None
    before: _PlaceText | None = None

    @property
    def filters(self) -> dict[str, Any]:
        """What chooses and orders the episodes, whatever the page."""
        return self.model_dump(exclude_defaults=True, exclude={"skip", "after", "before"})

    @property
    def narrows(self) -> bool:
        return bool(self.filters.keys() - {"order"})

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
    """`more` is where to go on from, in the search's direction. One that ran out of time is `paused` in that batch."""

    rows: list[tuple[Batch, int, StoredEpisode]] = field(default_factory=list)
    more: Place | None = None
    paused: Batch | None = None


def search(run: RunView, query: Query) -> Found:
    found, deadline, reached = Found(), 0.0, None
    origin = query.before or query.after
    with closing(_examined(run, query, Place.of(origin) if origin else None, bool(query.before))) as examined:
        for place, episode in itertools.islice(examined, query.skip, None):
            if reached is None:  # counted from here, so that every page gets somewhere
                deadline = time.monotonic() + SECONDS
            elif episode and len(found.rows) == PAGE:
                found.more = reached
                break
            elif time.monotonic() > deadline:
                found.more, found.paused = reached, place.batch
                break
            if episode:
                found.rows.append((*place, episode))
            reached = place
    if query.before:
        found.rows.reverse()
    return found


def beside(
    run: RunView, query: Query, origin: Place, backwards: bool, seconds: float, other_than_group: int | None = None
) -> tuple[Place, StoredEpisode] | None:
    """The match that the list has after `origin`, or before it. Raises TimeoutError if that takes over `seconds`."""
    deadline = time.monotonic() + seconds
    with closing(_examined(run, query, origin, backwards)) as examined:
        for place, episode in examined:
            if episode and (place.batch, episode.group) != (origin.batch, other_than_group):
                return place, episode
            if time.monotonic() > deadline:
                raise TimeoutError
    return None


def _examined(
    run: RunView, query: Query, origin: Place | None, backwards: bool
) -> Generator[tuple[Place, StoredEpisode | None], None, None]:
    """Each place beyond `origin`, with its episode if that matches."""
    # Most lines fail on their bytes, which spares parsing them. JSON's escapes hide the case of all but ASCII.
    sign = _SIGNS.get(query.trouble or "", b"")
    words = json.dumps(query.text.lower())[1:-1].encode() if query.text.isascii() else b"\\u"
    ordered = _by_reward if query.order in ("best", "worst") else _by_time
    with _Lines(run) as lines:
        for batch, entry in ordered(run, query, origin, backwards):
            episode = None
            if query.admits(entry.head):
                line = lines.read(batch, entry)
                if sign in line and (not words or words in line.lower()):
                    episode = parse(StoredEpisode, line)
            yield Place(batch, entry.line), episode if episode and query.matches(episode) else None


def _by_time(run: RunView, query: Query, origin: Place | None, backwards: bool) -> Iterator[tuple[Batch, Entry]]:
    """Within a batch, the list goes by line, whichever batch it has first."""
    rising = (query.order == "oldest") != backwards
    for batch in filter(query.takes, run.batches if rising else reversed(run.batches)):
        if origin and (batch < origin.batch if rising else batch > origin.batch):
            continue
        entries = run.entries(batch)
        if origin and batch == origin.batch:
            entries = [one for one in entries if (one.line < origin.line if backwards else one.line > origin.line)]
        for entry in reversed(entries) if backwards else entries:
            yield batch, entry


def _by_reward(run: RunView, query: Query, origin: Place | None, backwards: bool) -> Iterator[tuple[Batch, Entry]]:
    """Of equals, the newest come first. An origin that is not among them stands before all."""
    pairs = sorted(
        _by_time(run, query, None, False), key=lambda pair: pair[1].head.reward, reverse=query.order == "best"
    )
    at = next((at for at, (batch, entry) in enumerate(pairs) if (batch, entry.line) == origin), -1) if origin else -1
    return reversed(pairs[: max(at, 0)]) if backwards else iter(pairs[at + 1 :])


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
