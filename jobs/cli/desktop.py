"""`rollmesh desktop`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from rollmesh.errors import InputError
from rollmesh.jobs.cli.options import Terminal

SMALLEST, LARGEST = 128, 4096


def desktop(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The in-VM server's; 0 picks a free one.")] = 5000,
    evaluate_port: Annotated[int, typer.Option(min=0, max=65535, help="The evaluate server's; likewise.")] = 5050,
    size: Annotated[str, typer.Option(metavar="WIDTHxHEIGHT", help="The screen, in pixels.")] = "512x512",
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Append one JSON line for each request.")] = None,
) -> None:
    """Serve a practice desktop that speaks Windows Agent Arena's protocol, on loopback."""
    from rollmesh.envs.waa.practice.server import serve

    if port and port == evaluate_port:
        raise InputError(f"--port and --evaluate-port are both {port}; they must differ")
    with suppress(KeyboardInterrupt):  # the way to stop it
        serve(port, evaluate_port, _parse_size(size), log, lambda line: print(line, file=Terminal.out, flush=True))


def _parse_size(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"([0-9]{1,5})x([0-9]{1,5})", text)
    if not sides or not all(SMALLEST <= int(side) <= LARGEST for side in sides.groups()):
        raise InputError(f"--size is {text!r}; give WIDTHxHEIGHT, such as 1280x720, each from {SMALLEST} to {LARGEST}")
    return int(sides[1]), int(sides[2])
