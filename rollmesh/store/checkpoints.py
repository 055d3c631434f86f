"""Checkpoints: whole float32 tensors as safetensors files. A folder gets its name only once it is complete."""

import asyncio
import re
import shutil
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from rollmesh.config.schema import Adapter
from rollmesh.errors import InputError, RunError
from rollmesh.models.weights import Chunk
from rollmesh.store.files import FORMAT, MANIFEST, read_versioned, sync, to_json, write_atomically
from rollmesh.store.full_disk import DiskPatience
from rollmesh.store.paths import unused
from rollmesh.store.s3.client import Bucket, shown
from rollmesh.store.s3.download import fetch
from rollmesh.store.s3.upload import Mirror
from rollmesh.utils.shutdown import in_thread

PARTS = ("model", "optimizer", "critic")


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
            manifest = read_versioned(path / MANIFEST)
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

    def chunks(self, part: str) -> Iterator[Chunk]:
        if any(name.startswith(part) and not (self.path / name).exists() for name in self.files):
            fetch(self.path, part)
        for name in self.files:
            if name.startswith(part):
                try:
                    yield load_file(self.path / name)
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
        partial = self.folder / f".saving-{step}"
        files: dict[str, int] = {}
        sums: dict[str, int] = {}
        try:
            self.disk.write(partial.mkdir)
            for part in PARTS:
                async for chunk in state(part):
                    name = f"{part}-{len(files):05d}.safetensors"
                    files[name], sums[name] = await asyncio.to_thread(self._write_chunk, chunk, partial / name)
            manifest: dict[str, object] = {"format": FORMAT, "step": step, "model": model, "files": files}
            manifest |= {"crc32": sums, "weights": weights, "adapter": adapter and adapter.model_dump()}
            self.disk.write(lambda: write_atomically(partial / MANIFEST, to_json(manifest, indent=2)))
            partial.rename(self.path(step))
            sync(self.folder)
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot save step {step} in {self.folder}: {error}. Earlier checkpoints stand") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        if self.mirror:
            await in_thread(self.mirror.flush)

    def prune(self, keep: int, spare: Collection[int | None] = ()) -> None:
        for step in self.steps()[:-keep]:
            if step not in spare:
                shutil.rmtree(self.path(step).rename(self.folder / f".removing-{step}"))
                if self.mirror:
                    self.mirror.remove(self.path(step))

    def _write_chunk(self, chunk: Chunk, path: Path) -> tuple[int, int]:
        """Returns the file's size and checksum."""
        self.disk.write(lambda: _write(chunk, path))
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
