"""A machine's lock among all the commands of one host, whichever Ray cluster they use, if any."""

import asyncio
import fcntl
import hashlib
import os
import time
from pathlib import Path

from rollmesh.config.schema import Machine
from rollmesh.errors import EnvFault

POLL_SECONDS = 0.01


def lock_folder() -> Path:
    # Not under TMPDIR: commands with different temporary folders must still meet.
    return Path(os.environ.get("ROLLMESH_LOCK_DIR", "/tmp/rollmesh-locks"))


class HostLock:
    """A file lock, which the kernel frees when its holder dies.

    The file holds a ticket from the grant until a clean release. Whoever finds a ticket there knows that a request
    may still be at work on the machine.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._fd: int | None = None

    async def acquire(self, ticket: str, limit: float, settled: str | None = None) -> bool:
        """Take the machine, and say whether it needs a probe. `settled` is a ticket already waited out elsewhere."""
        deadline = time.monotonic() + limit
        # Only the holder of the turnstile may wait for the lock, so a busy run cannot starve a waiting command.
        turnstile = await self._take("turn", deadline, limit)
        try:
            fd = self._fd = await self._take("lock", deadline, limit)
        finally:
            os.close(turnstile)
        try:
            left = os.pread(fd, 256, 0).decode(errors="replace").strip()
            if left and left != settled:
                await asyncio.sleep(self._machine.settle or 0)
            os.pwrite(fd, ticket.encode().ljust(256), 0)
        except BaseException:
            self.release(clean=False)
            raise
        return bool(left)

    def release(self, clean: bool) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            if clean:
                os.ftruncate(fd, 0)
            fcntl.flock(fd, fcntl.LOCK_UN)  # explicitly, since a forked child may share the descriptor
            os.close(fd)

    async def _take(self, kind: str, deadline: float, limit: float) -> int:
        digest = hashlib.sha256(self._machine.name.encode()).hexdigest()[:32]
        fd = _open_for_all(lock_folder() / f"{digest}.{kind}")
        try:
            while True:
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return fd
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        name = self._machine.name
                        raise EnvFault(f"another command on this host held machine {name} for {limit:g} s") from None
                await asyncio.sleep(POLL_SECONDS)
        except BaseException:
            os.close(fd)
            raise


def _open_for_all(path: Path) -> int:
    """Open a file that every user of the host can lock, creating it and its folder if need be."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o1777)
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    os.fchmod(fd, 0o666)
    return fd
