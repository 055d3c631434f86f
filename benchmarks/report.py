"""What the long checks share: output that is kept apart from their commands', a time limit, and namespaces."""

import argparse
import contextlib
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

RUNS = 3
_ENCLOSED = "ROLLMESH_BENCHMARK_ENCLOSED"


def spread(figures: Sequence[float]) -> str:
    return f"{statistics.median(figures):.3g} ({min(figures):.3g} to {max(figures):.3g})"


def say(text: str) -> None:
    print(text, file=sys.__stdout__, flush=True)


@contextlib.contextmanager
def reported(prefix: str) -> Iterator[Path]:
    """A new folder, which stays. All that is printed, but for what is said, goes to its commands.log."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    say(f"run folders and logs: {folder}")
    with (folder / "commands.log").open("w", buffering=1) as log, contextlib.redirect_stdout(log):
        yield folder


def add_time_limit(parser: argparse.ArgumentParser) -> None:
    """`options.deadline` is then a time on the monotonic clock."""
    parser.add_argument(
        "--minutes",
        dest="deadline",
        metavar="N",
        type=lambda minutes: time.monotonic() + 60 * float(minutes),
        default=math.inf,
        help="do no more harm after so long, and go on to the checks",
    )


def enclose(module: str) -> None:
    """Start again in namespaces of its own. The shell there collects orphans, and all ends with it, however it ends."""
    if not os.environ.get(_ENCLOSED):
        spaces = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        spaces += ["--map-root-user"] if os.getuid() else []
        script = 'PATH=$PATH:/usr/sbin ip link set lo up && "$@"; exit $?'
        again = ["sh", "-c", script, "sh", sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe("unshare", ["unshare", *spaces, *again], os.environ | {_ENCLOSED: "1"})
