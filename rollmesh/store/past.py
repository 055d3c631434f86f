"""Reads a run's earlier training batches back from episodes/."""

import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import PIL.Image

from rollmesh.errors import RunError
from rollmesh.store.episode_log import BatchId
from rollmesh.store.files import read_lines
from rollmesh.store.s3.client import shown
from rollmesh.store.s3.download import fetch_file
from rollmesh.types import Forced, GroupRecord, Image, Sample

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
        samples: list[Sample] = []
        sequences: list[tuple[int, ...]] = []
        for call in episode["calls"]:
            before = () if call["parent"] is None else sequences[call["parent"]][: call["shared"]]
            context, sampled = (*before, *call["prompt"]), tuple(call["sampled"])
            forced = Forced(tuple(call["forced"]["ids"]), tuple(call["forced"]["places"])) if "forced" in call else None
            sequences.append(context + (forced.ids if forced else sampled))
            sampling = context, sampled, tuple(call["logprobs"]), call["temperature"], call["advantage"] or 0.0
            images = tuple(map(self._image, call["images"]))
            samples.append(Sample(*sampling, episode["group"], member, images, stale=True, forced=forced))
        return samples

    def _image(self, digest: str) -> Image:
        fetch_file(path := self._run / "images" / f"{digest}.png")
        if not path.exists():
            raise RunError(f"an episode that is replayed shows {shown(path)}, which is gone")
        png = path.read_bytes()
        return Image(digest, PIL.Image.open(io.BytesIO(png)).size, png)


def _summarised(step: int, episodes: list[Record]) -> Iterator[GroupRecord]:
    for _, members in itertools.groupby(range(len(episodes)), lambda number: episodes[number]["group"]):
        numbers = list(members)
        first, successes = episodes[numbers[0]], tuple(number for number in numbers if episodes[number]["success"])
        yield GroupRecord(step, first["task"], first["item"], len(numbers), successes)
