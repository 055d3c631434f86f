"""The cluster of a `rollmesh serve` that found none to join. It is on loopback, and commands that attach join it.

Its head node runs in a background process, so that those commands outlive a killed `serve` and can save their work.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollmesh.actors import ray_compat
from rollmesh.cluster.connect import ADDRESS, connected, noted_address
from rollmesh.errors import RunError
from rollmesh.store.files import write_atomically
from rollmesh.utils.shutdown import threads_at_work

_END_SECONDS = 8


@contextmanager
def background_head(folder: Path, limit: float) -> Iterator[str]:
    """Yields the address, which is noted in `folder` too. The cluster ends after this block and its last driver."""
    with (folder / "cluster.log").open("wb") as log:
        command = [sys.executable, "-P", "-m", "rollmesh.cluster.policy_server.local_head", str(folder)]
        head = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    assert head.stdin
    try:
        deadline = time.monotonic() + limit
        while not (address := noted_address(folder / ADDRESS)):
            if head.poll() is not None or time.monotonic() > deadline:
                raise RunError(f"Ray did not start; see {log.name}")
            time.sleep(0.1)
        yield address
    finally:
        head.stdin.close()
        if not threads_at_work():  # else this process is still one of its drivers
            with suppress(subprocess.TimeoutExpired):
                head.wait(_END_SECONDS)


def _run_head(note: Path) -> None:
    with connected(None):
        import ray

        write_atomically(note, address := ray.get_runtime_context().gcs_address)
        sys.stdin.read()  # until `serve` closes it, or dies
        with suppress(OSError):
            if note.read_text() == address:
                note.unlink()
        while any(pid != os.getpid() for pid in ray_compat.driver_pids()):
            time.sleep(0.5)


if __name__ == "__main__":
    _run_head(Path(sys.argv[1]) / ADDRESS)
