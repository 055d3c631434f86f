"""`rollmesh dataset` and `rollmesh clean`."""

from pathlib import Path
from typing import Annotated

import typer

from rollmesh.errors import InputError, RunError
from rollmesh.jobs.cli.options import Terminal


def dataset(
    source: Annotated[str, typer.Argument(help="A folder, a git URL, the hub's OWNER/NAME, or samples[:harbor].")],
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys of `env: terminal`.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="NAME_convert/train.parquet by default.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    subdir: Annotated[str, typer.Option(help="The source's folder that holds the tasks.")] = "",
    verify: Annotated[bool, typer.Option("--verify", help="Leave out tasks whose own solution fails.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Tasks to verify at once.")] = 4,
) -> None:
    """Make a Parquet table of terminal-bench or Harbor tasks."""
    import yaml

    from rollmesh.envs.terminal.dataset import convert
    from rollmesh.envs.terminal.settings import Settings
    from rollmesh.utils.parsing import parse_yaml

    config = {}
    for key, equals, value in (key.partition("=") for key in keys or ()):
        if not equals:
            raise InputError(f"give one source, and then KEY=VALUE; not {key!r}")
        try:
            config[key] = parse_yaml(value)
        except yaml.YAMLError:
            raise InputError(f"{key}: {value!r} is not YAML") from None
    convert(Settings.of(config | {"path": source}), out, revision, subdir, jobs * verify, Terminal.say)


def clean(
    engine: Annotated[str, typer.Option(metavar="auto|docker|podman", help="The container engine.")] = "auto",
    images: Annotated[bool, typer.Option("--images", help="Also remove tasks' images that are not in use.")] = False,
) -> None:
    """Remove the containers, networks and volumes of rollmesh processes that have ended."""
    import asyncio

    from rollmesh.envs.terminal import leftovers
    from rollmesh.envs.terminal.engine import Engine
    from rollmesh.envs.terminal.settings import Settings

    program = Engine(Settings.of({"engine": engine}).engine)
    asyncio.run(program.greet())
    chosen, there = asyncio.run(leftovers.sweep(program, leftovers.is_abandoned))
    removed = [f"{thing.kind} {thing.name}" for thing in chosen if thing not in there]
    removed += [f"image {name}" for name in asyncio.run(leftovers.remove_images(program))] if images else []
    for line in removed:
        Terminal.say(f"removed {line}")
    for thing in (thing for thing in there if leftovers.is_alive(thing.owner) is None):
        Terminal.say(
            f"kept {thing.kind} {thing.name}: its owner is on another host or in another container; run this there"
        )
    Terminal.say(f"{len(removed)} removed, {len(there)} kept")
    if stuck := [thing for thing in chosen if thing in there]:
        raise RunError(f"{program.name} did not remove {stuck[0].kind} {stuck[0].name}")
