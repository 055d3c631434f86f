"""`rollmesh trace`."""

import re
from typing import Annotated

import typer

from rollmesh.errors import InputError
from rollmesh.jobs.cli.options import Terminal


def trace(
    run: Annotated[str, typer.Argument(help="A run folder, live or finished.")],
    out: Annotated[str | None, typer.Option(help="A new file; by default RUN-trace-N.json in this folder.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="FIRST[-LAST]", help="Only these steps.")] = None,
) -> None:
    """Write one trace of all of a run's processes, which Perfetto opens."""
    from rollmesh.store.files import MARKER
    from rollmesh.store.folder import RunFolder
    from rollmesh.store.outputs import check_new, deliver, scratch
    from rollmesh.store.paths import durable, unused
    from rollmesh.store.s3.client import shown
    from rollmesh.store.s3.download import fetch_file
    from rollmesh.store.trace import write_trace
    from rollmesh.utils.console import Console

    if not run or out == "":
        raise InputError("the run and --out each need a name")
    chosen, console = None if steps is None else _steps(steps), Console(Terminal.out)
    folder = RunFolder(durable(run), console.warn)
    fetch_file(folder.path / MARKER)
    if not ((folder.path / MARKER).exists() and folder.kind()):
        raise InputError(f"{folder.name} holds no run")
    name = folder.path.name.replace("{", "").replace("}", "")
    target = durable(out) if out else unused(durable("."), f"{name}-trace-{{}}.json")
    check_new(target, "--out", folder=False)
    with scratch(target) as made:
        with made.open("w", encoding="utf-8") as file:
            count = write_trace(folder.path, file, chosen)
        if not count:
            raise InputError(f"{folder.name} has recorded nothing" + (f" in --steps {steps}" if steps else " yet"))
        deliver(made, target)
    console.say(f"wrote {count:,} slices to {shown(target)}; open it in Perfetto")


def _steps(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not (match and (steps := range(int(match[1]), int(match[2] or match[1]) + 1))):
        raise InputError(f"--steps should be a step or a range, such as 3 or 3-7, not {text!r}")
    return steps
