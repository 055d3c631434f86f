"""The viewer's one way to a run's files. Beneath a folder that the user named, it follows no link."""

import errno
import os
import stat
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from rollmesh.store.s3.download import fetch_file

T = TypeVar("T")


class Version(NamedTuple):
    """Changes whenever a file does."""

    mtime_ns: int
    size: int
    inode: int


@dataclass(frozen=True)
class Folder:
    """`parts` lead down from `root`. A `remote` one is a bucket's working copy, which gets a file on first use."""

    root: Path
    parts: tuple[str, ...] = ()
    remote: bool = False

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, parts=(*self.parts, name))

    @property
    def path(self) -> Path:
        return self.root.joinpath(*self.parts)

    def open(self, name: str) -> BinaryIO:
        """Raises OSError for anything but a plain file."""
        with self._entered() as folder:
            if self.remote and self.parts:  # those at the top come with each refresh
                fetch_file(self.path / _plain(name))
            fd = os.open(_plain(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)  # a pipe would hang
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.EINVAL, "not a plain file", name)
        return os.fdopen(fd, "rb", buffering=2**16)

    def read(self, name: str) -> bytes:
        """Nothing, for a file that cannot be read: a live run's files come and go."""
        with suppress(OSError), self.open(name) as file:
            return file.read()
        return b""

    def version(self, name: str) -> Version | None:
        with suppress(OSError), self._entered() as folder:
            return _version(os.stat(_plain(name), dir_fd=folder, follow_symlinks=False))
        return None

    def listing(self) -> tuple[list[str], list[str]]:
        """The names of its plain files, and of its folders."""
        with suppress(OSError), self._entered() as folder, os.scandir(folder) as found:
            entries = [entry for entry in found if not entry.name.startswith(".")]
            files = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
            return files, sorted(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
        return [], []

    @contextmanager
    def _entered(self) -> Iterator[int]:
        """Goes down one name at a time, so that a link which appears after a check gains nothing."""
        fd = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in self.parts:
                above, fd = fd, os.open(_plain(name), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                os.close(above)
            yield fd
        finally:
            os.close(fd)


class Digest:
    """What `parse` makes of a file's lines, kept until the file changes, for the `size` files last asked about."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __call__(self, parse: Callable[[Iterator[bytes]], T]) -> Callable[[Folder, str], T]:
        kept: OrderedDict[tuple[Folder, str], tuple[Version, T]] = OrderedDict()
        lock = threading.Lock()

        def digest(folder: Folder, name: str) -> T:
            try:
                with folder.open(name) as file:
                    version, known = _version(os.fstat(file.fileno())), kept.get((folder, name))
                    value = known[1] if known and known[0] == version else parse(file)
            except OSError:
                return parse(iter(()))
            with lock:
                kept[folder, name] = version, value
                kept.move_to_end((folder, name))
                if len(kept) > self._size:
                    kept.popitem(last=False)
            return value

        return digest


def _version(status: os.stat_result) -> Version:
    return Version(status.st_mtime_ns, status.st_size, status.st_ino)


def _plain(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise OSError(errno.EINVAL, "not a name", name)
    return name
