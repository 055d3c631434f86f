"""What the processes of one user on this host know of a server: its instances, and when it last failed.

    <server>.instance.<id>.<token>    locked by whoever uses that instance, and removed once it is closed
    <server>.failed[.<item>]          touched when the server fails, or fails at that item

The servers neither list their instances nor expire them, so what a killed process held is known only from here.
"""

import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from filelock import lock_descriptor

from rollmesh.errors import EnvFault
from rollmesh.harness.host_lock import lock_folder

AVOID_SECONDS = 60
REST_SECONDS = 600
"""How long a server may go on working on a request that nobody waits for."""


class InstanceStatus(StrEnum):
    """Of an instance that nobody holds."""

    ABANDONED = ""  # its holder died
    IDLE = "idle"  # it cannot be closed, and no request is at work on it
    RESTING = "resting"  # it could not be closed, and a request may be at work on it


class Record:
    """The right to one instance. The kernel gives it up when the process dies."""

    def __init__(self, path: Path, fd: int) -> None:
        self.id = int(path.name.split(".")[2])
        self._path, self._fd = path, fd
        self.status = os.pread(fd, 16, 0).decode(errors="replace")
        self.rested = time.time() - os.fstat(fd).st_mtime >= REST_SECONDS

    @property
    def superseded(self) -> bool:
        """Whether the server has since given the id out again, as it does after a restart."""
        return not self._path.exists()

    def write(self, status: InstanceStatus) -> None:
        os.ftruncate(self._fd, 0)
        os.pwrite(self._fd, status.encode(), 0)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._fd)


class InstanceRegistry:
    def __init__(self, server: str) -> None:
        self._folder = _private_folder()
        self._key = hashlib.sha256(server.encode()).hexdigest()[:24]

    def add(self, instance: int) -> Record:
        for earlier in self._folder.glob(f"{self._key}.instance.{instance}.*"):
            earlier.unlink(missing_ok=True)
        draft = self._folder / uuid.uuid4().hex  # under its real name it must never be seen unlocked
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        lock_descriptor(fd)
        return Record(draft.rename(self._folder / f"{self._key}.instance.{instance}.{draft.name}"), fd)

    def unheld(self) -> Iterator[Record]:
        """The caller holds each record that it is given, until it closes it."""
        for path in list(self._folder.glob(f"{self._key}.instance.*")):
            try:
                fd = os.open(path, os.O_RDWR)
            except FileNotFoundError:
                continue
            if lock_descriptor(fd, blocking=False) and path.exists():  # its holder may have removed it, then let go
                yield Record(path, fd)
            else:
                os.close(fd)

    def note_failure(self, item: int | None) -> None:
        for path in self._folder.glob(f"{self._key}.failed.*"):
            if not _recent(path):
                path.unlink(missing_ok=True)
        (self._folder / (f"{self._key}.failed" + ("" if item is None else f".{item}"))).touch()

    def last_failure(self, item: int) -> float:
        """0 if there has been none of late."""
        return max(_recent(self._folder / f"{self._key}.failed{suffix}") for suffix in ("", f".{item}"))


def _recent(path: Path) -> float:
    with suppress(FileNotFoundError):
        if time.time() - (touched := path.stat().st_mtime) < AVOID_SECONDS:
            return touched
    return 0


def _private_folder() -> Path:
    folder = lock_folder() / f"agentgym-{os.getuid()}"
    try:
        with suppress(FileExistsError):
            folder.parent.mkdir(parents=True)
            folder.parent.chmod(0o1777)  # it holds every user's machine locks too
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise EnvFault(f"cannot make {folder}: {error.strerror}; set ROLLMESH_LOCK_DIR") from None
    if folder.lstat().st_uid != os.getuid():
        raise EnvFault(f"{folder} belongs to another user; set ROLLMESH_LOCK_DIR")
    return folder
