"""`rollmesh export` in this process, which saves importing torch again."""

import io
from unittest.mock import patch

from rollmesh.jobs.cli import app
from rollmesh.jobs.cli.options import Terminal


def export(*arguments):
    """What the command prints. Its errors are raised."""
    with patch.object(Terminal, "out", io.StringIO()) as out:
        app(["export", *map(str, arguments)], standalone_mode=False)
    return out.getvalue()
