"""Brings the working copy of an s3:// folder up to date. Only small files come at once; `fetch` gets the others."""

import errno
import json
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import lock_descriptor

from rollmesh.store.files import MANIFEST, MARKER, to_json, write_atomically
from rollmesh.store.s3.client import Bucket, Stamp, cache_dir, in_turn
from rollmesh.store.s3.writer_lease import CLAIMS, last_claim

log = logging.getLogger(__name__)

AT_ONCE = 8
_STATE, _IN_USE = ".mirror.json", ".mirror.lock"
_APART = ("evals", "export")  # other commands write these, even while the run goes on
_SMALL = re.compile(rf"[^/]+\.(json|jsonl|yaml|txt)|checkpoints/step-\d+/{MANIFEST}")


@dataclass(frozen=True)
class CopyState:
    """The claims under which a copy was last written, and whether it may hold what the bucket lacks."""

    claims: tuple[str, ...] = ()
    ahead: bool = False


class WorkingCopy:
    def __init__(self, path: Path, bucket: Bucket, warn: Callable[[str], None]) -> None:
        self.path, self.bucket, self._warn = path, bucket, warn

    @property
    def state(self) -> CopyState:
        try:
            return CopyState(**json.loads((self.path / _STATE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return CopyState()

    @state.setter
    def state(self, state: CopyState) -> None:
        write_atomically(self.path / _STATE, to_json(asdict(state)))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with (self.path / _IN_USE).open("a") as file:
            if not lock_descriptor(file.fileno(), blocking=False):
                raise BlockingIOError(errno.EAGAIN, f"another command is using {self.path}")
            yield

    def pull(self, wrote_last: bool) -> None:
        """Make the copy agree with the bucket. What it has not sent stays only if nobody has written there since."""
        remote, local = self.remote_files(), self.files()
        ahead = self.state.ahead
        if ahead and not wrote_last:
            self._set_aside(local)
            ahead, local = False, {}
        whole = {name.rpartition("/")[0] for name in remote if name.endswith(f"/{MANIFEST}")}

        def unsent(name: str) -> bool:
            return ahead and name in local and name.rpartition("/")[0] not in whole

        small = {name: remote[name] for name in remote if _SMALL.fullmatch(name) and not unsent(name)}
        _download(self.bucket, small, self.path)
        for name, stamp in local.items():
            if name in small or stamp == remote.get(name):
                continue
            if wrote_last and "/" in name and name in remote and stamp.size == remote[name].size:
                os.utime(self.path / name, ns=(remote[name].mtime_ns,) * 2)  # it went up from here
            elif not unsent(name):
                (self.path / name).unlink()
        # A checkpoint that has lost its manifest would count as damaged, where it has only been pruned.
        for folder in (self.path / "checkpoints").glob("step-*"):
            if folder.is_dir() and not ahead and f"checkpoints/{folder.name}" not in whole:
                shutil.rmtree(folder)

    def files(self) -> dict[str, Stamp]:
        """Checkpoints are looked at first, so that all which was written before one is seen with it."""
        found = {}
        for top in sorted(self.path.iterdir(), key=lambda path: path.name != "checkpoints"):
            for path in _walk(top) if top.name not in _APART else ():
                try:
                    found[path.relative_to(self.path).as_posix()] = Stamp.of(path)
                except FileNotFoundError:
                    continue
        return found

    def remote_files(self) -> dict[str, Stamp]:
        files = self.bucket.files().items()
        return {name: stamp for name, stamp in files if "/." not in f"/{name}" and name.split("/")[0] not in _APART}

    def _set_aside(self, names: Mapping[str, Stamp]) -> None:
        target = cache_dir() / "set-aside" / f"{self.path.name}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:6]}"
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(target / name)
        self.state = CopyState()
        self._warn(
            f"{self.bucket.url} has changed since this host's last command there was cut short. "
            f"The bucket counts; that command's files are now in {target}"
        )


def refresh(path: Path, warn: Callable[[str], None] = log.warning) -> set[str]:
    """Bring a working copy up to date for reading, and return the names at the top of its folder in the bucket."""
    bucket = Bucket.behind(path)
    assert bucket
    names = bucket.top_names() - {CLAIMS}
    emptied = not names and (path / _STATE).exists()
    if emptied or names & {MARKER, MANIFEST}:  # else it is not ours, and may be vast
        copy = WorkingCopy(path, bucket, warn)
        # A copy that a command of this host is writing is as new as can be.
        with in_turn(path), suppress(BlockingIOError), copy.in_use():
            copy.pull(last_claim(bucket) in copy.state.claims)
    return names


def fetch(folder: Path, prefix: str = "") -> None:
    """If this is a folder of a working copy, get its files that start with `prefix` and are only in the bucket."""
    if bucket := Bucket.behind(folder):
        files = {name: stamp for name, stamp in bucket.files().items() if name.startswith(prefix)}
        if any(not (folder / name).exists() for name in files):
            with in_turn(folder):
                _download(bucket, {name: files[name] for name in files if not (folder / name).exists()}, folder)


def fetch_file(path: Path) -> None:
    """Likewise for one file, without listing its neighbours."""
    if not path.exists() and (bucket := Bucket.behind(path.parent)) and (stamp := bucket.stamp(path.name)):
        with in_turn(path.parent):
            bucket.download(path.name, stamp, path)


def _download(bucket: Bucket, files: Mapping[str, Stamp], folder: Path) -> None:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda name: bucket.download(name, files[name], folder / name), files))


def _walk(path: Path) -> Iterator[Path]:
    """Hidden files are unfinished or this host's own, and a folder with a lock is another working copy."""
    if path.name.startswith(".") or path.is_symlink():
        return
    if not path.is_dir():
        yield path
    elif not (path / _IN_USE).exists():
        try:
            children = list(path.iterdir())
        except FileNotFoundError:
            return
        for child in children:
            yield from _walk(child)
