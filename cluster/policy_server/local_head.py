"""The cluster of a `rollmesh serve` that found none to join. It is on loopback, and commands that attach join it.

A process of its own keeps it, so that those commands outlive a killed `serve` and can save their work.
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
def kept_cluster(folder: Path, limit: float) -> Iterator[str]:
    """Yields the address, which is noted in `folder` too. The cluster ends after this block and its last driver."""
    with (folder / "cluster.log").open("wb") as log:
        command = [sys.executable, "-P", "-m", "rollmesh.cluster.policy_server.local_head", str(folder)]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    assert keeper.stdin
    try:
        deadline = time.monotonic() + limit
        while not (address := noted_address(folder / ADDRESS)):
            if keeper.poll() is not None or time.monotonic() > deadline:
                raise RunError(f"Ray did not start; see {log.name}")
            time.sleep(0.1)
        yield address
    finally:
        keeper.stdin.close()
        if not threads_at_work():  # else this process is still one of its drivers
            with suppress(subprocess.TimeoutExpired):
                keeper.wait(_END_SECONDS)


def _keep(note: Path) -> None:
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
    _keep(Path(sys.argv[1]) / ADDRESS)
