"""Naming a process of this host, and making sure that it can send nothing more."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class LocalProcess:
    """Its start time tells it from a later one with the same pid."""

    pid: int
    started: float

    @staticmethod
    def of(pid: int) -> "LocalProcess":
        return LocalProcess(pid, _since_boot(psutil.Process(pid)))

    def alive(self) -> bool:
        try:
            return _alive(self._find())
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True

    def has_open(self, path: Path) -> bool:
        try:
            return any(file.path == str(path.resolve()) for file in self._find().open_files())
        except psutil.Error:
            return False

    def title(self) -> str:
        """Enough of its command line to recognise it."""
        try:
            words = [os.path.basename(word) for word in self._find().cmdline() if word]
        except psutil.Error:
            return "unknown"
        words = [word for word in words if not word.startswith(("python", "-"))]
        return " ".join(words[:2])

    def kill(self, limit: float = 10) -> bool:
        """SIGKILL it and its children, which works on a frozen process too. True once all are gone."""
        try:
            process = self._find()
            process.suspend()  # so that it starts no child that we would miss
            family = [process, *process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        deadline = time.monotonic() + limit
        while any(map(_alive, family)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def _find(self) -> psutil.Process:
        process = psutil.Process(self.pid)
        if abs(_since_boot(process) - self.started) > 0.5:
            raise psutil.NoSuchProcess(self.pid)
        return process


def _since_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # unlike either of them, unmoved by setting the clock


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
