"""`rollmesh play`."""

import logging
from typing import Annotated

import typer

from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, resolve


def play(
    overrides: Overrides = None,
    config: Files = None,
    task: Annotated[str | None, typer.Option(help="The first training task by default.")] = None,
    seed: Annotated[int, typer.Option(help="The episode's seed, or its row.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Read JSON strings, and print JSON objects.")] = False,
    print_config: PrintConfig = False,
) -> None:
    """Play one episode yourself."""
    import asyncio

    from rollmesh.rollout.play import Player, choose_task, play

    resolved = resolve(config, overrides, print_config)
    logging.getLogger("rollmesh").addHandler(logging.NullHandler())
    # Never closed, since that would wait for a thread that is still reading.
    replies = open(0, encoding="utf-8" if json else None, errors="replace", closefd=False)  # noqa: SIM115
    asyncio.run(play(*choose_task(resolved, task), seed, Player(replies, Terminal.out, json), resolved.model))
