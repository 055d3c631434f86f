"""What the long checks share: their output, kept apart from that of the commands that they run, and a time limit."""

import argparse
import contextlib
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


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
