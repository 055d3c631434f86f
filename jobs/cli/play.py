"""`rollmesh play`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rollmesh.config import Task
from rollmesh.errors import InputError
from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, resolve


def play(
    overrides: Overrides = None,
    config: Files = None,
    task: Annotated[str | None, typer.Option(help="The first training task by default.")] = None,
    seed: Annotated[int, typer.Option(help="The episode's seed, or its row.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Read JSON strings, and print JSON objects.")] = False,
    print_config: PrintConfig = False,
    record: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add the episode to a file for data.demos.")
    ] = None,
) -> None:
    """Play one episode yourself."""
    import asyncio

    from rollmesh.rollout.play import Player, choose_task, play
    from rollmesh.store.chats import append_chat
    from rollmesh.types import Group, GroupSpec

    resolved = resolve(config, overrides, print_config)
    logging.getLogger("rollmesh").addHandler(logging.NullHandler())
    # Never closed, since that would wait for a thread that is still reading.
    replies = open(0, encoding="utf-8" if json else None, errors="replace", closefd=False)  # noqa: SIM115
    (name, chosen), player = choose_task(resolved, task), Player(replies, Terminal.out, json)
    out = None if record is None else _appendable(record, name, chosen)
    episode = asyncio.run(play(name, chosen, seed, player, resolved.model))
    if out and episode.turns:
        append_chat(out, Group(GroupSpec(name, seed, 0, 1, 0, 0.0), (episode,)))
        player.tell(f"Added to {out}" + ("" if episode.success else ", marked as a failure, which is not imitated"))


def _appendable(name: str, task_name: str, task: Task) -> Path:
    """Checked before the episode, which may take a person many minutes."""
    from rollmesh.harness.registry import find_env

    if find_env(task.env).prompts_itself:
        raise InputError(f"--record: task {task_name} is an agent of your own; give the folder of a run as data.demos")
    path = Path(name).expanduser()
    try:
        with path.open("a+", encoding="utf-8", errors="replace") as file:
            file.seek(0)
            if (text := file.read()).strip() and not text.lstrip("\ufeff").startswith("{"):
                raise InputError(f"--record: {path} is no JSON Lines file; choose another")
            file.write("\n" if text and not text.endswith("\n") else "")
    except OSError as error:
        raise InputError(f"--record: cannot write to {path}: {error.strerror}") from None
    return path
