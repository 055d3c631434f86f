"""Entries of the episode log as JSON. Unlike the records in episodes/, they come back as exactly what was played."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from rollmesh.replies.reader import Reader, Reply, Tags
from rollmesh.types import (
    Asked,
    Call,
    Entry,
    Episode,
    FailureRecord,
    Forced,
    GroupEnd,
    Image,
    Observation,
    Outcome,
    Played,
    ResetResult,
    Span,
    Stop,
    Turn,
)

Record = dict[str, Any]
T = TypeVar("T")


def to_line(group: str, entry: Entry, images: set[Image]) -> str:
    """The pictures stand in it by name, and are added to `images`."""

    def fields(value: Any) -> Any:
        if type(value) is Image:
            images.add(value)
            return value.digest, value.size
        if type(value) is Observation and value.request:
            return vars(value) | {"request": None}
        if type(value) is Episode and value.opening.scores_groups:  # scoring them may read the replies again
            return vars(value) | {"readers": [getattr(turn.reply, "reader", None) for turn in value.turns]}
        return vars(value)

    if isinstance(entry, FailureRecord):
        record: Record = {"fault": entry, "machine": entry.machine, "spans": entry.spans}
    else:
        record = vars(entry)
    return json.dumps({"group": group, **record}, default=fields, separators=(",", ":"), check_circular=False) + "\n"


class EntryReader:
    """Raises `KeyError`, `TypeError` or `ValueError` for a damaged record. `png` gives a picture by its name."""

    def __init__(self, png: Callable[[str], bytes]) -> None:
        self._png = png
        self._seen: dict[str, Image] = {}

    def entry(self, record: Record) -> Entry:
        if "fault" in record:
            fault = FailureRecord(record["fault"])
            fault.machine, fault.spans = record["machine"], _spans(record)
            return fault
        if "episode" in record:
            return Played(record["member"], self._episode(record["episode"]))
        members = (member if isinstance(member, int) else self._episode(member) for member in record["members"])
        return GroupEnd(tuple(members), record["dropped_by_replies"])

    def _episode(self, record: Record) -> Episode:
        opening = record["opening"]
        readers = record.get("readers") or [None] * len(record["turns"])
        return Episode(
            _make(ResetResult, opening, observation=self._observation(opening["observation"])),
            tuple(map(self._call, record["calls"])),
            tuple(map(self._turn, record["turns"], readers)),
            Stop(record["stop"]),
            record["final"] and self._outcome(record["final"]),
            _spans(record),
            record["weights"],
        )

    def _call(self, record: Record) -> Call:
        tuples: Record = {name: tuple(record[name]) for name in ("prompt", "sampled", "logprobs")}
        forced = record["forced"] and Forced(tuple(record["forced"]["ids"]), tuple(record["forced"]["places"]))
        tuples["updates"] = tuple(map(tuple, record.get("updates", ())))
        return _make(Call, record, **tuples, images=self._images(record), forced=forced)

    def _turn(self, record: Record, reader: Record | None) -> Turn:
        reply, asked = record["reply"], record["asked"]
        if reader:
            reply = Reply(reply)
            reply.reader = _make(Reader, reader, tags=reader["tags"] and Tags(*reader["tags"]))
        if asked:
            asked = Asked(asked["after"], tuple(map(self._observation, asked["messages"])), asked["tools"])
        return Turn(reply, self._outcome(record["outcome"]), asked)

    def _outcome(self, record: Record) -> Outcome:
        return _make(Outcome, record, observation=self._observation(record["observation"]))

    def _observation(self, record: Record) -> Observation:
        earlier = tuple(map(self._observation, record["earlier"]))
        return _make(Observation, record, images=self._images(record), earlier=earlier)

    def _images(self, record: Record) -> tuple[Image, ...]:
        for digest, (width, height) in record["images"]:
            if digest not in self._seen:
                self._seen[digest] = Image(digest, (width, height), self._png(digest))
        return tuple(self._seen[digest] for digest, _ in record["images"])


def _make(kind: Callable[..., T], record: Record, **decoded: Any) -> T:
    return kind(**record | decoded)


def _spans(record: Record) -> tuple[Span, ...]:
    return tuple(Span(*span) for span in record["spans"])
