"""Reads a run's earlier training batches back from episodes/."""

import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import PIL.Image

from rollmesh.errors import RunError
from rollmesh.models.contexts import linked_contexts
from rollmesh.store.episode_log import BatchId
from rollmesh.store.files import read_lines
from rollmesh.store.s3.client import shown
from rollmesh.store.s3.download import fetch_file
from rollmesh.types import Call, Forced, GroupRecord, Image, Sample

Record = dict[str, Any]


class PastBatches:
    """An unbroken run reads them from there too, so it knows exactly what a resumed one does."""

    def __init__(self, run: Path, warn: Callable[[str], None]) -> None:
        self._run, self._warn = run, warn
        self._groups: dict[int, list[GroupRecord]] = {}

    def groups(self, steps: range) -> list[GroupRecord]:
        for step in steps:
            if step not in self._groups:
                self._groups[step] = list(_summarised(step, self.episodes(step)))
        return [group for step in steps for group in self._groups[step]]

    def forget(self, step: int) -> None:
        """Its file has been written anew."""
        self._groups.pop(step, None)

    def episodes(self, step: int) -> list[Record]:
        fetch_file(path := self._run / "episodes" / f"{BatchId('train', step)}.jsonl")
        if not path.exists():
            self._warn(f"{shown(path)} is gone, so replay and selection do without its episodes")
        return read_lines(path)

    def samples(self, episode: Record, member: int = 0) -> list[Sample]:
        """Its calls, with the advantages that they were trained with."""
        records = episode["calls"]
        images = {digest: self._image(digest) for digest in {name for one in records for name in one["images"]}}
        calls = [_call(record, images) for record in records]
        return [
            Sample(
                *(context, call.sampled, call.logprobs, call.temperature, record["advantage"] or 0.0),
                *(episode["group"], member, call.images),
                stale=True,
                forced=call.forced,
            )
            for record, call, context in zip(records, calls, linked_contexts(calls), strict=True)
        ]

    def _image(self, digest: str) -> Image:
        fetch_file(path := self._run / "images" / f"{digest}.png")
        if not path.exists():
            raise RunError(f"an episode that is replayed shows {shown(path)}, which is gone")
        png = path.read_bytes()
        return Image(digest, PIL.Image.open(io.BytesIO(png)).size, png)


def _call(record: Record, images: Mapping[str, Image]) -> Call:
    stored = record.get("forced")
    return Call(
        parent=record["parent"],
        shared=record["shared"],
        prompt=tuple(record["prompt"]),
        sampled=tuple(record["sampled"]),
        logprobs=tuple(record["logprobs"]),
        version=record["version"],
        temperature=record["temperature"],
        images=tuple(images[digest] for digest in record["images"]),
        forced=Forced(tuple(stored["ids"]), tuple(stored["places"])) if stored else None,
    )


def _summarised(step: int, episodes: list[Record]) -> Iterator[GroupRecord]:
    for _, members in itertools.groupby(range(len(episodes)), lambda number: episodes[number]["group"]):
        numbers = list(members)
        first, successes = episodes[numbers[0]], tuple(number for number in numbers if episodes[number]["success"])
        yield GroupRecord(step, first["task"], first["item"], len(numbers), successes)
