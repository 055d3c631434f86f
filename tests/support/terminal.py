"""A short run of the installed `rollmesh` command, with its input given and its two outputs kept apart."""

import os
import subprocess
import sys
from pathlib import Path

ROLLMESH = str(Path(sys.executable).with_name("rollmesh"))
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def rollmesh(folder, *arguments, stdin=b"", **variables):
    """The exit status, the output and the errors."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "LC_ALL": "C.UTF-8", **variables}
    done = subprocess.run(
        [ROLLMESH, *arguments], cwd=folder, input=stdin, env=environment, capture_output=True, timeout=120
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()
