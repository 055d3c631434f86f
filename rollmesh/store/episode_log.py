"""The episode log: all that a batch has played, on disk from the moment that it ends.

A batch has one or more files. Each command begins a new one, so nothing is ever appended to a line that a kill tore.
"""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from rollmesh.store.files import EPISODE_LOG, FORMAT, append_text, sync, to_json, write_atomically
from rollmesh.store.full_disk import DiskPatience
from rollmesh.store.log_entries import EntryReader, Record, to_line
from rollmesh.store.s3.download import fetch_file
from rollmesh.store.s3.upload import Mirror
from rollmesh.types import Entry, GroupEnd, Image, Played
from rollmesh.utils import redaction

SET_ASIDE = "set-aside"
FILE_BYTES = 2**20
"""A file that has grown past this is closed, since S3 takes a file only whole."""


class BatchId(NamedTuple):
    """A step's "train" batch, with its refills; or the "eval" batch that follows the step."""

    side: str
    step: int

    def __str__(self) -> str:
        return f"{self.side}-{self.step:06d}"


class Seal(NamedTuple):
    """Says that a batch was trained on or evaluated: under which settings, and with which groups."""

    settings: str
    groups: list[str]


@dataclass
class Logged:
    """What the log has of a batch: each group's entries by its key, and the last seal."""

    entries: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    seal: Seal | None = None

    def has_ended(self, group: str) -> bool:
        entries = self.entries.get(group, [])
        played = {entry.member for entry in entries if isinstance(entry, Played)}
        ends = [entry for entry in entries if isinstance(entry, GroupEnd)]
        return bool(ends) and ends[-1].refers_only_to(played)


class EpisodeLog:
    """`folder` is the run's. One thread writes, so that the disk holds up no episode."""

    def __init__(
        self, folder: Path, warn: Callable[[str], None], mirror: Mirror | None = None, disk: DiskPatience | None = None
    ) -> None:
        self._run, self._folder, self._warn, self._mirror = folder, folder / EPISODE_LOG, warn, mirror
        self._writer = ThreadPoolExecutor(1, "episode-log")
        self._waiting: deque[tuple[BatchId, str, Entry | Seal]] = deque()
        self._open: dict[BatchId, Path] = {}
        self._disk, self._due = disk or DiskPatience(), False
        self._known_damaged: set[BatchId] = set()
        self._failure: Exception | None = None

    def batches(self) -> list[BatchId]:
        return list(self._files)

    def append(self, batch: BatchId, group: str, entry: Entry | Seal) -> Future[None]:
        """Returns at once, with the write to come. It raises what an earlier write has met, such as a full disk."""
        self._check()
        self._waiting.append((batch, group, entry))
        if not self._due:
            self._due = True
            self._next_write = self._writer.submit(self._write_waiting)
        return self._next_write

    def flush(self) -> Future[None]:
        """Done once all that has been appended is on disk."""
        return self._writer.submit(self._check)

    def close(self) -> None:
        self._writer.shutdown()

    def read(self, batch: BatchId) -> Logged:
        logged, reader, damaged = Logged(), EntryReader(self._png), 0
        for line in self._lines(batch):
            try:
                record = json.loads(line)
                if "settings" in record:
                    logged.seal = Seal(record["settings"], record["groups"])
                else:
                    entry = reader.entry(record)
                    logged.entries[record["group"]].append(entry)
            except (KeyError, TypeError, ValueError, FileNotFoundError):
                damaged += 1
        if damaged and batch not in self._known_damaged:
            self._known_damaged.add(batch)
            self._warn(
                f"{damaged} line(s) of {batch} in the episode log are damaged, and what they held is played again"
            )
        return logged

    def copy_aside(self, batch: BatchId, groups: Collection[str]) -> None:
        """Keep these groups' lines beyond the batch's removal."""

        def chosen(line: bytes) -> bool:
            with suppress(KeyError, TypeError, ValueError):
                return json.loads(line)["group"] in groups
            return False

        self._keep(batch, list(filter(chosen, self._lines(batch))))

    def set_aside(self, batch: BatchId) -> None:
        self._keep(batch, list(self._lines(batch)))
        self.remove(batch)

    def remove(self, batch: BatchId) -> None:
        self._open.pop(batch, None)
        for path in self._files.pop(batch, ()):
            path.unlink(missing_ok=True)
            if self._mirror:
                self._mirror.remove(path)

    @cached_property
    def _files(self) -> dict[BatchId, list[Path]]:
        files = defaultdict(list)
        for path in sorted(self._folder.glob("*.jsonl")):
            if match := re.fullmatch(r"(train|eval)-(\d+)\.\d+\.jsonl", path.name):
                files[BatchId(match[1], int(match[2]))].append(path)
        return files

    def _lines(self, batch: BatchId) -> Iterator[bytes]:
        for path in self._files.get(batch, ()):
            *whole, _torn = path.read_bytes().split(b"\n")
            yield from whole

    def _keep(self, batch: BatchId, lines: list[bytes]) -> None:
        """Named by its content, so that doing it again after a kill adds nothing."""
        if content := b"".join(line + b"\n" for line in lines):
            (self._run / SET_ASIDE).mkdir(exist_ok=True)
            write_atomically(
                self._run / SET_ASIDE / f"{batch}.{hashlib.sha256(content).hexdigest()[:8]}.jsonl", content
            )

    def _png(self, digest: str) -> bytes:
        if not re.fullmatch(r"\w+", digest):
            raise ValueError("no picture's name")
        fetch_file(path := self._run / "images" / f"{digest}.png")
        return path.read_bytes()

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    def _write_waiting(self) -> None:
        self._due = False
        images: set[Image] = set()
        lines, secrets = defaultdict(list), redaction.certain()
        try:
            self._check()  # after a failure, a later line could refer to one that is missing
            for _ in range(len(self._waiting)):
                batch, group, entry = self._waiting.popleft()
                lines[batch].append(_masked(_line(group, entry, images), secrets))
            written = self._disk.write(partial(write_images, self._run, images))  # before any line that names them
            written += [self._disk.write(partial(self._write, batch, "".join(own))) for batch, own in lines.items()]
            if self._mirror:
                self._mirror.send_now(written)
        except Exception as error:
            self._failure = error

    def _write(self, batch: BatchId, text: str) -> Path:
        if (path := self._open.get(batch)) and path.stat().st_size <= FILE_BYTES:
            append_text(path, text)
            return path
        last = max((int(earlier.suffixes[0][1:]) for earlier in self._files.get(batch, ())), default=0)
        path = self._folder / f"{batch}.{last + 1:06d}.jsonl"
        self._folder.mkdir(exist_ok=True)
        append_text(path, text)
        sync(self._folder)
        self._open[batch] = path
        self._files[batch].append(path)
        return path


def write_images(run: Path, images: Collection[Image]) -> list[Path]:
    """Returns the files that are new."""
    written = []
    for image in images:
        if not (path := run / "images" / f"{image.digest}.png").exists():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, image.png)
            written.append(path)
    return written


def _line(group: str, entry: Entry | Seal, images: set[Image]) -> str:
    return to_json({"format": FORMAT, **entry._asdict()}) if isinstance(entry, Seal) else to_line(group, entry, images)


def _masked(line: str, secrets: list[str]) -> str:
    if not redaction.in_json(secrets, line):
        return line
    record: Record = json.loads(line)
    return to_json(redaction.without(secrets, record))
