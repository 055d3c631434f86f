"""A machine's lock among all the commands of one host, whichever Ray cluster they use, if any.

    <machine>.lock                                 the file lock, and the mark of a lease that has not come back clean
    <machine>.<arrival>.<pid>.<start>.<silence>    a claim: one for the holder and each waiter, touched as a heartbeat

The file lock alone keeps holders apart. The claims put waiters in order, and tell them whom to kill if it freezes.
"""

import asyncio
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from rollmesh.config.schema import Machine, Timeouts
from rollmesh.errors import EnvFault
from rollmesh.utils.process import LocalProcess

POLL_SECONDS = 0.01
BEATS = 10
"""Heartbeats within one `timeouts.silence`."""
QUEUE_BEATS = 4
"""A waiter that has missed this many is passed over."""
_MARK_BYTES = 256


class MachineBusy(EnvFault):
    """The machine did not come free in time."""


def lock_folder() -> Path:
    # Not under TMPDIR: commands with different temporary folders must still meet.
    return Path(os.environ.get("ROLLMESH_LOCK_DIR", "/tmp/rollmesh-locks"))


@dataclass(frozen=True)
class HostClaim:
    """`silent` is the time since its last heartbeat, and `silence` the most that it may be."""

    arrival: int
    process: LocalProcess
    silent: float
    silence: float

    @property
    def responsive(self) -> bool:
        return self.silent < self.silence * QUEUE_BEATS / BEATS

    def describe(self) -> str:
        state = "" if self.responsive else f", silent for {self.silent:.0f} s"
        return f"pid {self.process.pid} ({self.process.title()}{state})"


@dataclass(frozen=True)
class HostView:
    """`rest` is the time that is left to settle, if nobody holds the machine and its last lease ended unclean."""

    holder: HostClaim | None
    queue: tuple[HostClaim, ...]
    rest: float | None


@dataclass(frozen=True)
class _Mark:
    """What the lock's file holds from a grant until a clean release. `gone` is when the holder was first seen gone."""

    ticket: str
    settle: float
    gone: float | None = None

    @classmethod
    def read(cls, fd: int) -> "_Mark | None":
        text = os.pread(fd, _MARK_BYTES, 0).decode(errors="replace").strip()
        if match := re.fullmatch(r"(\S+) (\d+\.\d+)(?: (\d+\.\d+))?", text):
            return cls(match[1], float(match[2]), float(match[3]) if match[3] else None)
        return cls(text.split()[0][:64], 0) if text else None

    def write(self, fd: int) -> None:
        text = f"{self.ticket} {self.settle:f}" + ("" if self.gone is None else f" {self.gone:f}")
        os.pwrite(fd, text.encode().ljust(_MARK_BYTES), 0)

    def rest(self, settle: float) -> float:
        rested = 0 if self.gone is None else max(0, time.monotonic() - self.gone)
        return max(0, max(settle, self.settle) - rested)


class HostLock:
    """A file lock, which the kernel frees when its holder dies.

    The file holds a ticket from the grant until a clean release. Whoever finds a ticket there knows that a request
    may still be at work on the machine. Each heartbeat first calls `pulse`, and so stops while that blocks.
    """

    def __init__(
        self, machine: Machine, silence: float = Timeouts().silence, pulse: Callable[[], object] = lambda: None
    ) -> None:
        self._name, self._settle = machine.name, machine.settle or 0
        self._silence, self._pulse = silence, pulse
        self._path = lock_folder() / f"{hashlib.sha256(machine.name.encode()).hexdigest()[:32]}.lock"
        self._fd: int | None = None
        self._heartbeat: _Heartbeat | None = None

    async def acquire(self, ticket: str, limit: float, settled: str | None = None) -> bool:
        """Take the machine, and say whether it needs a probe. `settled` is a ticket already waited out elsewhere."""
        arrival = time.monotonic_ns()
        self._heartbeat = self._claim(arrival)
        try:
            fd = self._fd = await self._take(arrival, limit)
            left = _note_gone(fd)
            if left and left.ticket != settled:
                await asyncio.sleep(left.rest(self._settle))
            _Mark(ticket, self._settle).write(fd)
        except BaseException:
            self.release(clean=False)
            raise
        return left is not None

    def release(self, clean: bool) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            if clean:
                os.ftruncate(fd, 0)
            unlock_descriptor(fd)  # explicitly, since a forked child may share the descriptor
            os.close(fd)
        if self._heartbeat:
            self._heartbeat.close()

    def view(self) -> HostView:
        """Who holds the machine and who waits. If its holder is gone, the machine's rest counts from now on."""
        claims = self._claims()
        with closing(self._claim(time.monotonic_ns())):  # or, frozen in here, this process would keep the lock
            if (fd := _locked(self._path)) is not None:
                try:
                    left = _note_gone(fd)
                finally:
                    os.close(fd)
                return HostView(None, tuple(claims), left.rest(self._settle) if left else None)
        holder = next((claim for claim in claims if claim.process.has_open(self._path)), None)
        if holder is None and claims:  # another user's open files cannot be seen
            holder = claims[0]
        return HostView(holder, tuple(claim for claim in claims if claim != holder), None)

    async def _take(self, arrival: int, limit: float) -> int:
        deadline = time.monotonic() + limit
        while True:
            claims = self._claims()
            for claim in claims:
                # Anyone can write a claim, so it is believed only of a process that has the lock's file open. A
                # waiter has that for an instant at a time, and so may stay frozen for as long as it likes.
                frozen = claim.silent > claim.silence and claim.process.pid != os.getpid()
                if frozen and claim.process.has_open(self._path):
                    await asyncio.to_thread(claim.process.kill)
            first = not any(claim.arrival < arrival and claim.responsive for claim in claims)
            if first and (fd := _locked(self._path)) is not None:
                return fd
            if time.monotonic() > deadline:
                holder = self.view().holder
                who = f": {holder.describe()}" if holder and holder.arrival != arrival else ""
                raise MachineBusy(f"another command on this host held machine {self._name} for {limit:g} s{who}")
            await asyncio.sleep(POLL_SECONDS)

    def _claim(self, arrival: int) -> "_Heartbeat":
        own = LocalProcess.of(os.getpid())
        name = f"{self._path.stem}.{arrival}.{own.pid}.{own.started * 1000:.0f}.{self._silence * 1000:.0f}"
        return _Heartbeat(self._path.with_name(name), self._silence / BEATS, self._pulse)

    def _claims(self) -> list[HostClaim]:
        """Those of living processes, in order of arrival."""
        claims = []
        for path in self._path.parent.glob(f"{self._path.stem}.*.*"):
            if match := re.fullmatch(r"\w+\.(\d+)\.(\d{1,9})\.(\d+)\.(\d+)", path.name):
                arrival, pid, started, silence = map(int, match.groups())
                with suppress(OSError):  # withdrawn meanwhile, or another user's to remove
                    if (process := LocalProcess(pid, started / 1000)).alive():
                        claims.append(
                            HostClaim(arrival, process, time.monotonic() - path.lstat().st_mtime, silence / 1000)
                        )
                    else:
                        path.unlink()
        return sorted(claims, key=lambda claim: claim.arrival)


class _Heartbeat:
    """Keeps a claim fresh from a thread, so that an environment that blocks does not lose its machine."""

    def __init__(self, path: Path, period: float, pulse: Callable[[], object]) -> None:
        self._path = path
        self._stopped = threading.Event()
        self._mutex = threading.Lock()  # or a last beat could bring a withdrawn claim back
        self._touch()
        threading.Thread(target=self._run, args=(period, pulse), daemon=True).start()

    def close(self) -> None:
        with self._mutex:
            self._stopped.set()
            self._path.unlink(missing_ok=True)

    def _run(self, period: float, pulse: Callable[[], object]) -> None:
        while not self._stopped.wait(period):
            pulse()
            with self._mutex, suppress(OSError):
                if not self._stopped.is_set():
                    self._touch()

    def _touch(self) -> None:
        fd = _open_for_all(self._path)
        now = time.monotonic()  # one clock for the whole host, which neither its sleep nor a change of date moves
        os.utime(fd, (now, now))
        os.close(fd)


def _locked(path: Path) -> int | None:
    fd = _open_for_all(path)
    if lock_descriptor(fd, blocking=False):
        return fd
    os.close(fd)
    return None


def _note_gone(fd: int) -> _Mark | None:
    """With the lock taken: the mark that was left. It is dated, so that a wait which is cut short still counts."""
    left = _Mark.read(fd)
    if left and (left.gone is None or left.gone > time.monotonic()):  # a later date is from before a reboot
        (left := replace(left, gone=time.monotonic())).write(fd)
    return left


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
