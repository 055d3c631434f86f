"""A private Xvfb that cannot outlive this process."""

import ctypes
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from Xlib.display import Display

from rollmesh.errors import InputError, RunError

START_SECONDS = 60
_PR_SET_PDEATHSIG = 1


@contextmanager
def private_display(size: tuple[int, int]) -> Iterator[Display]:
    """Enter this on the main thread, before any other starts."""
    program = shutil.which("Xvfb")
    if program is None:
        raise InputError(
            "the practice desktop needs Xvfb, which is not on PATH; install it with "
            "`sudo apt-get install xvfb` (Debian, Ubuntu) or `sudo dnf install xorg-x11-server-Xvfb` (Fedora)"
        )
    # Left to choose, Xvfb starts at :0, and in a container it may take over the socket of the user's own screen.
    name = f":{1000 + secrets.randbelow(10**8)}"
    reader, writer = os.pipe()
    options = ["-displayfd", str(writer), "-screen", "0", f"{size[0]}x{size[1]}x24", "-nolisten", "tcp"]
    options += ["-terminate", "-s", "0", "-r", "-extension", "GLX"]  # no screen saver, key repeat or OpenGL
    with tempfile.TemporaryFile() as output, open(reader, "rb") as ready:
        with open(writer, "wb"):
            process = subprocess.Popen(
                [program, name, *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writer],
                start_new_session=True,  # Ctrl-C reaches only us, so that the two end in order
                preexec_fn=_end_with_parent(),
            )
        try:
            if not (select.select([ready], [], [], START_SECONDS)[0] and ready.readline()):
                output.seek(0)
                said = output.read()[-1000:].decode(errors="replace").strip()
                raise RunError(f"Xvfb did not start: {said or 'it gave no reason'}")
            yield Display(f"unix/{name}")
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _end_with_parent() -> Callable[[], object] | None:
    """-terminate ends Xvfb when its last client leaves. This covers a kill while a viewer is connected too."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
