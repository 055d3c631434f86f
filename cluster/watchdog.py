"""Ends a private cluster once its driver has gone, however it went. Left alone, Ray's agents linger for minutes."""

import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil


def start_watchdog(pids: Iterable[int]) -> subprocess.Popen[bytes]:
    """It kills these processes and their descendants when its input closes: at this process's exit, at the latest."""
    command = [sys.executable, "-P", __file__, *map(str, pids)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)


def _families(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {process, *process.children(recursive=True)}
    return found


if __name__ == "__main__":
    # Looked up now, while the pids are sure to be these processes'. psutil refuses to kill a later owner of one.
    watched = _families(process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:])
    sys.stdin.read()
    for member in _families(watched):
        with suppress(psutil.NoSuchProcess):
            member.kill()
