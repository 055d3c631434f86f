"""Checkpoints: float32 tensors as safetensors files. A folder gets its name only once it is complete.

A chunk is one file; or a file for each worker, with its rows of the chunk's tensors.
"""

import asyncio
import itertools
import os
import re
import shutil
import uuid
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from rollmesh.config.schema import Adapter
from rollmesh.errors import InputError, RunError
from rollmesh.models.weights import Chunk, joined
from rollmesh.store.files import FORMAT, MANIFEST, read_versioned, sync, to_json, write_atomically
from rollmesh.store.full_disk import DiskPatience
from rollmesh.store.paths import unused
from rollmesh.store.s3.client import Bucket, shown
from rollmesh.store.s3.download import fetch
from rollmesh.store.s3.upload import Mirror
from rollmesh.utils.shutdown import in_thread

PARTS = ("model", "optimizer", "critic")
SHARDED_FORMAT = 2

Files = dict[str, tuple[int, int]]
"""Each one's size and checksum, by its name."""


@dataclass(frozen=True)
class Checkpoint:
    """`model` is the run's `model.path`; None in a dry run, whose checkpoints hold no tensors.

    With an `adapter`, the model's tensors are LoRA's alone. `weights` is the name that episodes know them by.
    """

    path: Path
    step: int
    model: str | None
    files: tuple[str, ...]
    adapter: Adapter | None = None
    weights: str = ""

    @classmethod
    def open(cls, path: Path, part: str = "") -> "Checkpoint":
        """Raises `Damaged` unless every file is there, with a sound header, and its size and checksum as written.

        With a `part`, the other parts of a checkpoint in S3 stay there until they are read. Nor are they summed.
        """
        fetch(path, part)  # outside the `try`: an outage or a full disk is no damage
        try:
            manifest = read_versioned(path / MANIFEST, SHARDED_FORMAT)
            if not (isinstance(manifest["step"], int) and isinstance(manifest["model"], str | None)):
                raise ValueError(f"{MANIFEST} names no step or no model")
            for name, size in manifest["files"].items():
                if not name.startswith(part) and Bucket.behind(path):
                    continue
                if (path / name).stat().st_size != size:
                    raise ValueError(f"{name} has changed size")
                safe_open(path / name, "numpy")
                if name.startswith(part) and "crc32" in manifest and _crc32(path / name) != manifest["crc32"][name]:
                    raise ValueError(f"{name} does not match its checksum")
            adapter = manifest.get("adapter") and Adapter.model_validate(manifest["adapter"])
            weights = manifest.get("weights", f"step {manifest['step']}")
            return cls(path, manifest["step"], manifest["model"], tuple(manifest["files"]), adapter, weights)
        except (OSError, ValueError, KeyError, AttributeError, SafetensorError) as error:
            raise Damaged(f"checkpoint {shown(path)} is damaged: {error}") from None

    def is_here(self, manifest: bytes) -> bool:
        """Whether this host has all its files, under the `manifest` that another has read."""
        paths = [self.path / name for name in (MANIFEST, *self.files)]
        return all(map(os.path.exists, paths)) and paths[0].read_bytes() == manifest

    def chunk_names(self, parts: tuple[str, ...]) -> list[str]:
        return list(dict.fromkeys(_chunk_name(name) for name in self.files if name.startswith(parts)))

    def chunks(self, part: str) -> Iterator[Chunk]:
        """Of a part; or the one chunk of that name."""
        if any(name.startswith(part) and not (self.path / name).exists() for name in self.files):
            fetch(self.path, part)
        for name, shards in itertools.groupby(self.files, _chunk_name):
            if name.startswith(part):
                try:
                    yield joined([load_file(self.path / shard) for shard in shards])
                except SafetensorError as error:
                    raise Damaged(f"checkpoint {self.path} is damaged: {name}: {error}") from None


class Damaged(InputError):
    """Something outside rollmesh has changed a checkpoint."""


class Checkpoints:
    """The checkpoints of one run. Whatever else is put in their folder is left alone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mirror: Mirror | None = None
        self.disk = DiskPatience()

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def latest(self, warn: Callable[[str], None], part: str = "") -> Checkpoint | None:
        """The newest whole checkpoint. If there are only damaged ones, that is an error and not a fresh start."""
        damage = []
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.open(self.path(step), part)
            except Damaged as error:
                damage.append(error)
                continue
            for problem in damage:
                warn(f"{problem}; using step {step} instead")
            return checkpoint
        if damage:
            raise damage[0]
        return None

    def tidy(self, step: int) -> None:
        """Before going on from `step`: remove what a kill left, and set later, damaged checkpoints aside."""
        for path in (*self.folder.glob(".saving-*"), *self.folder.glob(".removing-*")):
            shutil.rmtree(path)
        for later in self.steps():
            if later > step:
                self.path(later).rename(unused(self.folder, f"damaged-{{}}-step-{later:06d}"))
                if self.mirror:
                    self.mirror.remove(self.path(later))

    async def save(
        self,
        step: int,
        model: str | None,
        state: Callable[[str], AsyncIterator[Chunk]],
        adapter: Adapter | None = None,
        weights: str = "",
    ) -> None:
        files: Files = {}
        with self.begun(step) as partial:
            try:
                for part in PARTS:
                    async for chunk in state(part):
                        name = file_name(part, len(files))
                        files[name] = await asyncio.to_thread(write_chunk, chunk, partial / name, self.disk)
            except (OSError, SafetensorError) as error:
                raise self.failure(step, error) from None
            await self.commit(partial, step, model, files, adapter, weights)

    @contextmanager
    def begun(self, step: int) -> Iterator[Path]:
        """A folder of a new name, so that no worker of an earlier try writes to it. It goes unless it is committed."""
        partial = self.folder / f".saving-{step}-{uuid.uuid4().hex[:12]}"
        try:
            self.disk.write(partial.mkdir)
        except OSError as error:
            raise self.failure(step, error) from None
        try:
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    async def commit(
        self, partial: Path, step: int, model: str | None, files: Files, adapter: Adapter | None, weights: str
    ) -> None:
        names = sorted(files, key=lambda name: name.partition("-")[2])
        manifest = {
            "format": SHARDED_FORMAT if any(map(_is_shard, names)) else FORMAT,
            "step": step,
            "model": model,
            "files": {name: files[name][0] for name in names},
            "crc32": {name: files[name][1] for name in names},
            "weights": weights,
            "adapter": adapter and adapter.model_dump(),
        }
        try:
            self.disk.write(lambda: write_atomically(partial / MANIFEST, to_json(manifest, indent=2)))
            partial.rename(self.path(step))
            sync(self.folder)
        except OSError as error:
            raise self.failure(step, error) from None
        if self.mirror:
            await in_thread(self.mirror.flush)

    def failure(self, step: int, error: Exception) -> RunError:
        return RunError(f"cannot save step {step} in {self.folder}: {error}. Earlier checkpoints stand")

    def prune(self, keep: int, spare: Collection[int | None] = ()) -> None:
        for step in self.steps()[:-keep]:
            if step not in spare:
                shutil.rmtree(self.path(step).rename(self.folder / f".removing-{step}"))
                if self.mirror:
                    self.mirror.remove(self.path(step))


def file_name(part: str, number: int, rank: int = 0, workers: int = 1) -> str:
    return f"{part}-{number:05d}.rank-{rank:05d}.safetensors" if workers > 1 else f"{part}-{number:05d}.safetensors"


def _chunk_name(file: str) -> str:
    return file.partition(".")[0]


def _is_shard(name: str) -> bool:
    return ".rank-" in name


def write_chunk(chunk: Chunk, path: Path, disk: DiskPatience) -> tuple[int, int]:
    """Returns the file's size and checksum."""
    disk.write(lambda: _write(chunk, path))
    return path.stat().st_size, _crc32(path)


def _write(chunk: Chunk, path: Path) -> None:
    save_file(chunk, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
    sync(path)


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value
